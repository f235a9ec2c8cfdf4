"""Tells a model's tower, projector and language model apart."""

from typing import Any


def within(name: str, parent: str | None) -> bool:
    return parent is not None and f"{name}.".startswith(f"{parent}.")


class ModelParts:
    """Classifies the name of a module or parameter as `vision`, `projector` or `language`."""

    def __init__(self, model: Any) -> None:
        names = {module: name for name, module in model.named_modules() if name}
        self.tower = names.get(model.get_encoder(modality="image"))
        self.decoder = names.get(model.get_decoder())
        self.head = names[model.get_output_embeddings()]

    def of(self, name: str) -> str:
        if self.tower is None or within(name, self.decoder) or within(name, self.head):
            return "language"
        return "vision" if within(name, self.tower) and "merger" not in name else "projector"
