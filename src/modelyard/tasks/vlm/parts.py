"""Tells a model's tower, projector and language model apart."""

from typing import Any


def within(name: str, parent: str | None) -> bool:
    return parent is not None and f"{name}.".startswith(f"{parent}.")


class ModelParts:
    """Classifies the name of a module or parameter as `vision`, `projector` or `language`.

    An audio tower counts as `vision`.
    """

    def __init__(self, model: Any) -> None:
        names = {module: name for name, module in model.named_modules() if name}
        self.tower = names.get(model.get_encoder(modality="image"))
        self.audio_tower = names.get(model.get_encoder(modality="audio"))
        self.decoder = names.get(model.get_decoder())
        self.head = names[model.get_output_embeddings()]

    def of(self, name: str) -> str:
        alone = self.tower is None and self.audio_tower is None
        if alone or within(name, self.decoder) or within(name, self.head):
            return "language"
        if within(name, self.audio_tower):  # An Omni model's holds its projector.
            return "projector" if name.startswith(f"{self.audio_tower}.proj") else "vision"
        return "vision" if within(name, self.tower) and "merger" not in name else "projector"

    def serves_audio(self, name: str) -> bool:
        """Whether a part that is not `language` works on sound, rather than on images."""
        return self.tower is None or within(name, self.audio_tower)
