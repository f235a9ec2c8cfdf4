"""A transformers model for object detection or instance segmentation, as a detector."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelyard import hub
from modelyard.anonymizer.config import SearchConfig
from modelyard.config.trust import is_trusted
from modelyard.data.config import LABELS
from modelyard.data.media.regions import Detection, from_mask, reframe
from modelyard.engine.device.hardware import choose_device
from modelyard.errors import InputError

_MASK_SIDE = 1024  # masks are made no larger, since a model gives a hundred of them


class TransformerDetector:
    """Finds people with a transformers model, as boxes or as masks."""

    def __init__(self, subject: str, search: SearchConfig, device: str) -> None:
        self.subject, self.search = subject, search
        self.device = choose_device(device)
        self.processor, model, self.segments = _load(search.detector)
        self.model = model.to(self.device, memory_format=torch.channels_last).eval()
        self._canvas = _canvas(self.processor, model.config.model_type)
        self.processor.do_pad = False  # Boxes and masks must span the image, and no more.
        names = model.config.id2label
        self.labels = [int(i) for i, name in names.items() if name.lower() in LABELS[subject]]
        if not self.labels:
            raise ValueError(f"it has none of the labels {', '.join(LABELS[subject])}")

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, video: bool) -> list[Detection]:
        height, width = pixels.shape[:2]
        shown = (0, 0, width, height)
        if self._canvas:
            # Training placed the boxes on the padded image, so the search must pad alike.
            aspect = self._canvas[1] / self._canvas[0]
            height, width = max(height, math.ceil(width / aspect)), max(width, int(height * aspect))
            pixels = reframe(pixels, shown, (0, 0, width, height))
        inputs = self.processor(
            images=pixels.copy(),
            input_data_format="channels_last",
            return_tensors="pt",
            **self._resizing(height, width, video),
        ).to(self.device)
        outputs = self.model(**inputs)
        logits = outputs.get("logits", outputs.get("class_queries_logits"))
        if not logits.isfinite().all():
            raise InputError(f"{self.search.detector} gives NaN scores. Choose another detector.")
        decode = self._masks if self.segments else self._boxes
        found = decode(outputs, self._scores(logits[0]), height, width)
        return [each for each in found if each.box[0] <= shown[2] and each.box[1] <= shown[3]]

    def _resizing(self, height: int, width: int, video: bool) -> dict[str, Any]:
        own, side = dict(self.processor.size), self.search.size
        if self._canvas:
            zoom = 1 if side == "auto" else side / min(self._canvas)
            height, width = (round(each * zoom) for each in self._canvas)
            return {"size": {"height": height, "width": width}}
        if not own.get("shortest_edge"):
            return {} if side == "auto" else {"size": {"height": side, "width": side}}
        if side == "auto":
            if not video or min(height, width) >= own["shortest_edge"]:
                return {}
            side = min(height, width)
            return {"size": {"shortest_edge": side, "longest_edge": max(height, width)}}
        return {"size": {"shortest_edge": side, "longest_edge": 2 * side}}

    def _scores(self, logits: Tensor) -> Tensor:
        """Each query's probability of being a person, even where another label is likelier."""
        if logits.shape[-1] > len(self.model.config.id2label):  # the last is "no object"
            return logits.softmax(-1)[:, self.labels].sum(-1)
        return logits.sigmoid()[:, self.labels].amax(-1)

    def _boxes(self, outputs: Any, scores: Tensor, height: int, width: int) -> list[Detection]:
        kept = scores >= self.search.threshold
        centres, sides = outputs.pred_boxes[0, kept].split(2, -1)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], -1).clamp(0, 1)
        return [
            Detection(self.subject, tuple(box), score).moved(0, 0, width, height)
            for box, score in zip(corners.tolist(), scores[kept].tolist(), strict=True)
        ]

    def _masks(self, outputs: Any, scores: Tensor, height: int, width: int) -> list[Detection]:
        kept = scores >= self.search.threshold
        masks = outputs.get("pred_masks", outputs.get("masks_queries_logits"))[0, kept]
        boxes = self._boxes(outputs, scores, height, width) if "pred_boxes" in outputs else None
        shrink = min(1, _MASK_SIDE / max(height, width))
        shape = max(1, round(height * shrink)), max(1, round(width * shrink))
        found = []
        for index, score in enumerate(scores[kept].tolist()):
            mask = torch.nn.functional.interpolate(masks[index, None, None], shape, mode="bilinear")
            if outlined := from_mask(self.subject, (mask[0, 0] > 0).cpu().numpy(), score):
                found.append(outlined.moved(0, 0, width / shape[1], height / shape[0]))
            elif boxes:
                found.append(boxes[index])
        return found


def _canvas(processor: Any, model_type: str) -> tuple[int, int] | None:
    """The height and width that the processor pads every image to, if there is one."""
    if not getattr(processor, "do_pad", False):
        return None
    if size := getattr(processor, "pad_size", None):
        return size["height"], size["width"]
    side = dict(processor.size).get("longest_edge")
    return (side, side) if side and model_type.startswith("eomt") else None


def _load(name: str) -> tuple[Any, Any, bool]:
    """The processor, the model, and whether that gives masks."""
    trust = {"trust_remote_code": is_trusted()}
    with hub.loading("anonymize", f"The detector {name}") as library:
        config = library.AutoConfig.from_pretrained(name, **trust)
        saved_as = (config.architectures or [""])[0]
        segments = saved_as.endswith("Segmentation") and "Semantic" not in saved_as
        kind = getattr(library, saved_as) if segments else library.AutoModelForObjectDetection
        model = hub.load(kind, name, part=True, config=config, dtype=torch.float32, **trust)
        return library.AutoImageProcessor.from_pretrained(name, **trust), model, segments
