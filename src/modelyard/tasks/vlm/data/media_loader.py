"""Finds what the model needs for an example's media: cached features, or else tensors."""

from dataclasses import dataclass

from modelyard.engine.features import FeatureCache
from modelyard.errors import SampleError
from modelyard.tasks.vlm.records import media
from modelyard.tasks.vlm.records.record import Record
from modelyard.tasks.vlm.text.media_processor import Inputs, MediaProcessor
from modelyard.tasks.vlm.text.tokens import Example, Span


def key_of(*spans: Span) -> str:
    return " ".join(f"{span.kind} {span.identity}" for span in spans)


@dataclass
class MediaLoader:
    """Loads the media of examples, in loader workers too."""

    media_processor: MediaProcessor
    apart: bool = False
    """Whether each image is processed alone, rather than all of an example's together. The runner
    sets it."""
    features: FeatureCache | None = None
    """The cached outputs of a frozen vision tower. The first forward pass sets it."""

    def load(self, example: Example, record: Record, loaded: dict[str, Inputs]) -> None:
        """Add the example's media to `loaded`, unless they are there already."""
        if not example.spans:
            return
        sources = {media.identity(each): each for kind in record.media().values() for each in kind}
        for spans in [(span,) for span in example.spans] if self.apart else [example.spans]:
            if (key := key_of(*spans)) in loaded:
                continue
            if not all(span.identity in sources for span in spans):
                raise SampleError("its media have changed since the run began")
            loaded[key] = self.recall(key) or self.media_processor.process(
                [self.media_processor.load(span.kind, sources[span.identity]) for span in spans]
            )

    def recall(self, key: str) -> Inputs | None:
        return self.features.get(key) if self.features else None
