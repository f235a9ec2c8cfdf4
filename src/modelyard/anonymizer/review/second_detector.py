"""The detector that searches the outputs for what is still visible."""

import numpy as np

from modelyard.anonymizer.config import AnonymizeJob, SearchConfig
from modelyard.anonymizer.detect import detectors
from modelyard.anonymizer.detect.finder import merge, windows
from modelyard.data.media.regions import Detection, slices
from modelyard.errors import InputError


class SecondDetector:
    """Searches the outputs for what should have been hidden."""

    def __init__(self, job: AnonymizeJob, detector: str) -> None:
        review = job.review
        self._tile, self.every = job.tile, review.every
        search = SearchConfig(detector=detector, threshold=review.threshold, margin=0)
        self._detect = detectors.open_detector(review.subject, search, job.device)

    def __call__(self, pixels: np.ndarray, video: bool) -> list[Detection]:
        return merge(
            detection.moved(*window[:2])
            for window in windows(pixels.shape[1], pixels.shape[0], self._tile)
            for detection in self._detect(pixels[slices(window)], video)
        )


def open_second_detector(job: AnonymizeJob) -> tuple[SecondDetector | None, list[str]]:
    """The job's, if it has one, and a warning if the default one cannot be loaded."""
    named = job.review.detector
    if named not in ("auto", None):
        try:
            return SecondDetector(job, str(named)), []
        except InputError as error:
            raise InputError(f"review.detector: {_cause(error)}") from error
    # A detector that has searched the input would find little more in the output.
    names_faces = "detector" in job.faces.model_fields_set
    if named is None or not (names_faces if job.detections else job.target == "bodies"):
        return None, []
    try:
        return SecondDetector(job, job.faces.detector), []
    except InputError as error:
        return None, [
            f"The outputs were not searched for faces that are still visible. {_cause(error)}\n"
            "Give a downloaded one as review.detector=FILE.onnx, or set review.detector=null."
        ]


def _cause(error: InputError) -> str:
    """Without the advice, which is about the first detector's keys."""
    return str(error).partition("\n")[0]
