"""Turning boxes into outlines with a promptable segmenter, such as SAM."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from scipy.ndimage import binary_fill_holes

from modelyard import hub
from modelyard.anonymizer.detect import pretrained
from modelyard.anonymizer.detect.detectors import pixels_key
from modelyard.config.trust import is_trusted
from modelyard.data.media.regions import (
    Detection,
    from_mask,
    grow,
    intersection,
    iou,
    outward,
    slices,
)
from modelyard.engine.features import Features

_SMALLEST = 1 / 16  # of the image. SAM draws on a grid of 256, which is too coarse for less.
_REACH = 0.1  # of a box's scale: how far beyond it an outline may go
_MIN_QUALITY = 0.8  # the IoU that the segmenter predicts for its best mask
_MIN_FIT = 0.7  # the IoU of the outline's own box with the detector's
_MIN_FILL = 0.2  # of the outline's box


class Segmenter:
    """Outlines detections. Where it is in doubt, it leaves the box."""

    def __init__(self, name: str, device: str) -> None:
        trust = {"trust_remote_code": is_trusted()}
        with (
            hub.explained("segmenter", name, "--boxes needs none."),
            hub.loading("anonymize", f"The segmenter {name}") as library,
        ):
            kind = library.AutoModelForMaskGeneration
            model = hub.load(kind, name, part=True, dtype=torch.float32, **trust)
            self.processor = library.AutoImageProcessor.from_pretrained(name, **trust)
        self.hardware = pretrained.prepare(device)
        self._cache = pretrained.cache_for(model, self.processor, self.hardware)
        self.model = model.to(self.hardware.device).eval()

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, found: Sequence[Detection]) -> list[Detection]:
        image, encoded = pixels_key(pixels), cache(partial(self._encode, pixels))
        smallest = _SMALLEST * math.sqrt(pixels.shape[0] * pixels.shape[1])
        return [
            self._outlined(each, image, encoded)
            if each.mask is None and each.scale >= smallest
            else each
            for each in found
        ]

    def _outlined(self, found: Detection, image: str, encoded: Callable[[], Any]) -> Detection:
        key = f"{image} {found.box}"
        if (drawn := self._cache.get(key)) is None:
            self._cache.put(key, drawn := self._draw(found, *encoded()))
        height, width = drawn["shape"].tolist()
        mask = np.unpackbits(drawn["mask"].numpy(), count=height * width).reshape(height, width)
        outline = from_mask(found.subject, mask.astype(bool), found.score)
        if outline is None or outline.mask is None:
            return found
        box = outline.moved(*drawn["place"].tolist()).box
        sure = drawn["quality"] >= _MIN_QUALITY and iou(box, found.box) >= _MIN_FIT
        if not sure or outline.mask.mean() < _MIN_FILL:
            return found
        return replace(found, box=box, mask=outline.mask)

    def _encode(self, pixels: np.ndarray) -> tuple[Any, Any]:
        inputs = self.processor(
            images=pixels.copy(), input_data_format="channels_last", return_tensors="pt"
        )
        with self.hardware.autocast():
            image = inputs["pixel_values"].to(self.hardware.device)
            return inputs, self.model.get_image_embeddings(image)

    def _draw(self, found: Detection, inputs: Any, embeddings: Any) -> Features:
        """The mask around one box in the model's own pixels, and where that lies in the image."""
        canvas = inputs["pixel_values"].shape[2:]
        height, width = map(int, inputs.get("reshaped_input_sizes", [canvas])[0])  # SAM pads
        full_height, full_width = inputs["original_sizes"][0].tolist()
        across, down = full_width / width, full_height / height
        prompt = found.moved(0, 0, 1 / across, 1 / down)
        with self.hardware.autocast():
            boxes = torch.tensor([[prompt.box]], device=self.hardware.device)
            outputs = self.model(image_embeddings=embeddings, input_boxes=boxes)
        # Its several answers may each be a part, such as the person without their hat.
        logits = outputs.pred_masks[0].float().amax(1, keepdim=True)
        inside = torch.nn.functional.interpolate(logits, canvas, mode="bilinear")[0, 0] > 0
        near = grow(prompt.box, _REACH * prompt.scale)
        window = outward(intersection(near, (0, 0, width, height)))
        mask = binary_fill_holes(inside[slices(window)].cpu().numpy())
        place = window[0] * across, window[1] * down, across, down
        return {
            "mask": torch.from_numpy(np.packbits(mask)),
            "shape": torch.tensor(mask.shape),
            "place": torch.tensor(place, dtype=torch.float64),
            "quality": outputs.iou_scores.max().float().cpu(),
        }
