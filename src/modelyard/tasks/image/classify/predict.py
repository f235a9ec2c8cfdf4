"""A classifier's answer for new images."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modelyard.tasks.image.classify.model import ClassifierCard
from modelyard.vision.onnx import Outputs
from modelyard.vision.predictor import ImagePredictor, top_class


class ClassPredictor(ImagePredictor):
    """Gives each image its likeliest class, and every class's probability."""

    def __init__(self, card: ClassifierCard, outputs: Outputs, **options: Any) -> None:
        super().__init__(card, outputs, ["head"], **options)
        self.classes = card["classes"]

    def _result(
        self, item: Any, shape: tuple[int, ...], outputs: Sequence[Tensor]
    ) -> dict[str, Any]:
        return top_class(self.classes, outputs[0])
