"""A transformers model for object detection or instance segmentation, as a detector."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from modelyard import hub
from modelyard.anonymizer.config import SearchConfig, key_of, plain_label
from modelyard.anonymizer.detect import pretrained
from modelyard.anonymizer.detect.base import Saturated, pixels_key
from modelyard.config.trust import is_trusted
from modelyard.data.media.regions import Detection, from_mask, reframe
from modelyard.engine.features import Features
from modelyard.errors import InputError

_MASK_SIDE = 1024  # masks are made no larger, since a model gives a hundred of them
_STORED = 0.05  # A query that is less likely than this to be any object is not worth storing.
_SATURATED = 0.8  # of the queries
# Of COCO's 91 names these have no annotations, so a model that lists them never finds them.
_NEVER_ANNOTATED = {
    *("street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door"),
    "blender",
}


class TransformerDetector:
    """Finds one subject with a transformers model, as boxes or as masks."""

    def __init__(self, subject: str, search: SearchConfig, device: str) -> None:
        self.subject, self.search = subject, search
        self.processor, model, self.segments = _load(search.detector)
        names = {int(index): plain_label(name) for index, name in model.config.id2label.items()}
        if set(names.values()) >= _NEVER_ANNOTATED:
            names = {index: name for index, name in names.items() if name not in _NEVER_ANNOTATED}
        wanted = search.labels_of(subject, names.values())
        self.labels = [index for index, name in names.items() if name in wanted]
        if not self.labels:
            raise InputError(
                f"The detector {search.detector} cannot find {subject}: it has none of the labels "
                f"{', '.join(sorted(wanted))}.\nName one that can as {key_of(subject)}.detector, "
                "draw the boxes on the review page, or bring them with --detections COCO.json. "
                f"Its labels are: {', '.join(sorted(set(names.values()) - {'n/a'})[:100])}"
            )
        self._canvas = _canvas(self.processor, model.config.model_type)
        self.processor.do_pad = False  # Boxes and masks must span the image, and no more.
        self.hardware = pretrained.prepare(device)
        self._cache = pretrained.cache_for(model, self.processor, self.hardware)
        self.model = model.to(self.hardware.device, memory_format=torch.channels_last).eval()
        if self.hardware.precision == "bf16":
            _backbone_to_bf16(self.model)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, video: bool) -> list[Detection]:
        height, width = pixels.shape[:2]
        shown = (0, 0, width, height)
        if self._canvas:
            # Training placed the boxes on the padded image, so the search must pad alike.
            aspect = self._canvas[1] / self._canvas[0]
            height, width = max(height, math.ceil(width / aspect)), max(width, int(height * aspect))
            pixels = reframe(pixels, shown, (0, 0, width, height))
        resizing = self._resizing(height, width, video)
        lowest = min(_STORED, self.search.threshold)
        # Nothing in the key is particular to the subject, so subjects share a model's one pass.
        key = f"{pixels_key(pixels)} {resizing} {lowest}"
        if (queries := self._cache.get(key)) is None:
            self._cache.put(key, queries := self._queries(pixels, resizing, lowest))
        scores = self._probability(queries["logits"], self.labels)
        found = (self._masks if self.segments else self._boxes)(queries, scores, height, width)
        found = [each for each in found if each.box[0] <= shown[2] and each.box[1] <= shown[3]]
        return Saturated(found) if queries["used"] >= _SATURATED else found

    def _queries(self, pixels: np.ndarray, resizing: dict[str, Any], lowest: float) -> Features:
        """The model's outputs for the queries that may be objects, and the share that are."""
        inputs = self.processor(
            images=pixels.copy(), input_data_format="channels_last", return_tensors="pt", **resizing
        )
        outputs = self.model(**inputs.to(self.hardware.device))
        logits = outputs.get("logits", outputs.get("class_queries_logits"))
        if not logits.isfinite().all():
            raise InputError(f"{self.search.detector} gives NaN scores. Choose another detector.")
        parts = {"logits": logits, "boxes": outputs.get("pred_boxes")}
        if self.segments:
            parts["masks"] = outputs.get("pred_masks", outputs.get("masks_queries_logits")).half()
        objects = self._probability(logits[0], slice(len(self.model.config.id2label)))
        kept = {k: v[0, objects >= lowest].cpu() for k, v in parts.items() if v is not None}
        return kept | {"used": (objects >= 0.5).float().mean().cpu()}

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

    def _probability(self, logits: Tensor, labels: list[int] | slice) -> Tensor:
        """Each query's probability of having one of these labels, even if another is likelier."""
        if logits.shape[-1] > len(self.model.config.id2label):  # the last is "no object"
            return logits.softmax(-1)[:, labels].sum(-1)
        return logits.sigmoid()[:, labels].amax(-1)

    def _boxes(self, queries: Features, scores: Tensor, height: int, width: int) -> list[Detection]:
        kept = scores >= self.search.threshold
        centres, sides = queries["boxes"][kept].split(2, -1)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], -1).clamp(0, 1)
        return [
            Detection(self.subject, tuple(box), score).moved(0, 0, width, height)
            for box, score in zip(corners.tolist(), scores[kept].tolist(), strict=True)
        ]

    def _masks(self, queries: Features, scores: Tensor, height: int, width: int) -> list[Detection]:
        kept = scores >= self.search.threshold
        masks = queries["masks"][kept].float()
        boxes = self._boxes(queries, scores, height, width) if "boxes" in queries else None
        shrink = min(1, _MASK_SIDE / max(height, width))
        shape = max(1, round(height * shrink)), max(1, round(width * shrink))
        found = []
        for index, score in enumerate(scores[kept].tolist()):
            mask = torch.nn.functional.interpolate(masks[index, None, None], shape, mode="bilinear")
            if outlined := from_mask(self.subject, (mask[0, 0] > 0).numpy(), score):
                found.append(outlined.moved(0, 0, width / shape[1], height / shape[0]))
            elif boxes:
                found.append(boxes[index])
        return found


def _backbone_to_bf16(model: Any) -> None:
    """The backbone takes most of the time. The rest stays, as bf16 would round boxes by pixels."""

    def cast(tree: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)

    if (backbone := getattr(model.base_model, "backbone", None)) is not None:
        backbone.bfloat16()
        backbone.register_forward_pre_hook(lambda _, inputs: cast(inputs, torch.bfloat16))
        backbone.register_forward_hook(lambda _, __, outputs: cast(outputs, torch.float32))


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
