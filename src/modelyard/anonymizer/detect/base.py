"""What detectors and segmenters have in common."""

from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from modelyard.data.media.regions import Detection

Detector = Callable[[np.ndarray, bool], list[Detection]]
"""Takes upright RGB pixels, and whether to leave small ones at their size, as in video."""
Outliner = Callable[[np.ndarray, Sequence[Detection]], list[Detection]]
"""Gives the detections in an image their masks."""


class Saturated(list[Detection]):
    """The result of a detector that has used up its queries, and so may have left some out."""


def pixels_key(pixels: np.ndarray) -> str:
    """Stands for an image in the cache."""
    return f"{pixels.shape} {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(pixels).data)}"
