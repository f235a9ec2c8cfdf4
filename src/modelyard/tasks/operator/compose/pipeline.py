"""Runs trees whose inputs are chosen, and renders and saves their results."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modelyard.console import log
from modelyard.data.media.images import decode
from modelyard.data.sources.inputs import encoded
from modelyard.errors import InputError, SampleError
from modelyard.tasks.operator.config import ComposeJob, DecoderConfig
from modelyard.tasks.operator.data.views import White
from modelyard.tasks.operator.model import files
from modelyard.tasks.operator.model.trained import TrainedOperator
from modelyard.tasks.operator.modes import TEXT
from modelyard.tasks.operator.render import Gallery, ImageDecoder, Tile, sheet

_TILE = 224


@dataclass(frozen=True)
class Leaf:
    """An input of a tree: an image in any form, or an embedding as a path or a tensor."""

    label: str
    value: Any = field(compare=False)
    caption: str | None = field(default=None, compare=False)

    def image(self) -> Image.Image | None:
        """The decoded image, or None for an embedding."""
        value = self.value
        is_vector = isinstance(value, Tensor) and value.squeeze().ndim < 2
        if is_vector or (isinstance(value, Path) and is_embedding(value)):
            return None
        return Image.fromarray(decode(encoded(value), self.label))


ABSENT = Leaf("(absent)", White().render())
"""A garment that the outfit does not have."""


@dataclass(frozen=True)
class Call:
    """An operator applied to its inputs. None is a dropped input. Equal calls run only once."""

    name: str
    operator: TrainedOperator
    images: "tuple[Call | Leaf | None, ...]"
    text: str | None = None
    guidance: float | None = None

    def __str__(self) -> str:
        parts = [
            f"{slot}={_written(each)}" if ABSENT in self.images else _written(each)
            for slot, each in zip(self.operator.slots, self.images, strict=False)
            if each != ABSENT
        ]
        if TEXT in self.operator.slots:
            parts.append("_" if self.text is None else f'"{self.text}"')
        parts += [] if self.guidance is None else [f"guidance={self.guidance:g}"]
        return f"{self.name}({', '.join(parts)})"

    def most_steps(self) -> int:
        """The most denoising steps that an operator of this tree takes by default."""
        inner = [each.most_steps() for each in self.images if isinstance(each, Call)]
        return max([self.operator.card["sampling"]["steps"], *inner])

    def leaves(self) -> Iterator[Leaf | str]:
        for each in self.images:
            if isinstance(each, Call):
                yield from each.leaves()
            elif each and each != ABSENT:
                yield each
        yield from filter(None, [self.text])


def _written(node: "Call | Leaf | None") -> str:
    return node.label if isinstance(node, Leaf) else str(node or "_")


def is_embedding(path: Path) -> bool:
    return path.suffix in files.EMBEDDINGS


class Pipeline:
    """Runs trees with a job's seeds, guidance and outputs. The job's own `tree` is not read."""

    def __init__(self, settings: ComposeJob, operator: TrainedOperator) -> None:
        self.settings, self.encoder = settings, operator.encoder
        self.device = device = operator.prior.clip_mean.device
        self.to = Path(settings.to) if settings.to else None
        if settings.decoders and not self.to:
            raise InputError("a decoder makes images, which need a folder. Add --to DIR.")
        self.decoders = [ImageDecoder(each, self.encoder, device) for each in settings.decoders]
        if not (settings.gallery or "decoders" in settings.model_fields_set):
            self._find_decoder()
        self._has_warned_of_seeds = False
        self.gallery = Gallery(settings.gallery, self.encoder, device) if settings.gallery else None
        self._stems: set[str] = set()
        self._cached_embed = functools.lru_cache(4096)(self._embed)
        self._cached_apply = functools.lru_cache(4096)(self._apply)

    def _find_decoder(self) -> None:
        """Take the encoder's own decoder, or else say how to see the results."""
        name, nearest = self.encoder.decoder, "--gallery DIR shows the nearest images of a folder."
        if not name:
            log.info(
                f"Each result is an embedding, and no decoder is known for "
                f"{self.encoder.config.name}. {nearest}"
            )
        elif not self.to:
            log.info(f"Each result is an embedding. With --to DIR, {name} draws it.")
        else:
            try:
                config = DecoderConfig.model_construct(name=name)
                self.decoders = [ImageDecoder(config, self.encoder, self.device)]
            except InputError as error:
                log.warning(f"The results are saved as embeddings only. {nearest}\n{error}")

    def forget(self) -> None:
        """Clear the caches, since files may have changed since they were read."""
        self._cached_embed.cache_clear()
        self._cached_apply.cache_clear()

    def _embed(self, leaf: Leaf) -> Tensor:
        encoder = self.encoder
        if (image := leaf.image()) is not None:
            return encoder.images([np.asarray(image)], self.device)[0]
        if isinstance(leaf.value, Tensor):
            return files.checked_embedding(leaf.value, encoder.width, leaf.label).to(self.device)
        return files.read_embedding(leaf.value, encoder.width, encoder.identity).to(self.device)

    def _value(self, node: Call | Leaf | None, seed: int) -> Tensor | None:
        if isinstance(node, Call):
            return self._cached_apply(node, seed, _guidance(node))
        return self._cached_embed(node) if node else None

    def _apply(self, node: Call, seed: int, guidance: float) -> Tensor:
        images = [self._value(each, seed) for each in node.images]
        return node.operator.apply(images, node.text, seed, guidance, self.settings.steps)

    def run(self, tree: Call) -> list[dict[str, Any]]:
        """A result for each seed and guidance scale, or one that has an `error`."""
        settings, results = self.settings, []
        is_mean = (settings.steps or tree.most_steps()) == 1
        if is_mean and settings.seeds != (0,) and not self._has_warned_of_seeds:
            self._has_warned_of_seeds = True
            log.warning(
                "One step gives the mean result, which is the same for every seed. For "
                "results that differ, add --steps 25."
            )
        try:
            for seed in settings.seeds:
                for guidance in settings.guidance or [_guidance(tree)]:
                    embedding = self._cached_apply(tree, seed, guidance)
                    result = {"input": str(tree), "seed": seed, "guidance": float(guidance)}
                    if self.gallery:
                        paths, cosines = zip(*self.gallery.nearest(embedding), strict=True)
                        result |= {"nearest": list(paths), "cosines": list(cosines)}
                    results.append(result | {"embedding": embedding.tolist()})
        except SampleError as error:
            return [{"input": str(tree), "error": str(error)}]
        if self.to:
            self._write(self.to, tree, results)
        return results

    def _write(self, folder: Path, tree: Call, results: Sequence[dict[str, Any]]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stem = self._stem(tree)
        rows = [[_tile(leaf) for leaf in tree.leaves()] or [("no inputs", None)]]
        first = rows[0][0][1]
        inputs = [self._value(each, results[0]["seed"]) for each in tree.images if each]
        if self.settings.show_mean and inputs:
            mean = torch.stack([each for each in inputs if each is not None]).mean(0)
            rows.append([("inputs' mean", None), *self._nearest(mean), *self._decoded(mean, first)])
        for result in results:
            seed, guidance = result["seed"], result["guidance"]
            embedding = torch.tensor(result["embedding"], device=self.device)
            name = f"{stem}_s_{seed}_cfg_{guidance}"
            written = [folder / f"{name}_img_emb.{self.settings.embedding_format}"]
            if self.settings.embedding_format == "pth":
                files.write_pops_embedding(written[0], embedding, self._negative)
            else:
                files.write_embedding(written[0], embedding, self.encoder.identity)
            decoded = self._decoded(embedding, first)
            for number, (_, image) in enumerate(decoded):
                written.append(folder / f"{name}_{number}.png")
                image.save(written[-1])
            title = f"seed {seed}, guidance {guidance:g}"
            title += "\n\nThe nearest images follow." if self.gallery else ""
            rows.append([(title, None), *self._nearest(embedding), *decoded])
            result["files"] = list(map(str, written))
        if self.gallery or self.decoders:
            sheet(rows, _TILE).save(folder / f"{stem}.jpg", quality=90)
            for result in results:
                result["sheet"] = str(folder / f"{stem}.jpg")

    @functools.cached_property
    def _negative(self) -> Tensor:
        return self.encoder.blank(self.device)

    def _stem(self, tree: Call) -> str:
        words = [each if isinstance(each, str) else Path(each.label).stem for each in tree.leaves()]
        words = words if self.settings.embedding_format == "pth" else [tree.name, *words]
        stem = base = re.sub(r"[^\w.-]+", "-", "_".join(words))[:80].strip("-.") or tree.name
        while stem.lower() in self._stems:
            stem = f"{base}-{len(self._stems)}" if stem == base else f"{stem}-1"
        self._stems.add(stem.lower())
        return stem

    def _nearest(self, embedding: Tensor) -> list[Tile]:
        found = self.gallery.nearest(embedding) if self.gallery else []
        return [
            (f"cosine {cosine:.3f}: {Path(path).name}", Leaf(path, Path(path)).image())
            for path, cosine in found
        ]

    def _decoded(
        self, embedding: Tensor, first: Image.Image | None
    ) -> list[tuple[str, Image.Image]]:
        return [
            (f"{Path(each.config.name).name}, seed {seed}", each.render(embedding, seed, first))
            for each in self.decoders
            for seed in self.settings.decoder_seeds
        ]


def _guidance(node: Call) -> float:
    return node.operator.card["sampling"]["guidance"] if node.guidance is None else node.guidance


def _tile(leaf: Leaf | str) -> Tile:
    if isinstance(leaf, str):
        return f'"{leaf}"', None
    return leaf.caption or Path(leaf.label).name, leaf.image()
