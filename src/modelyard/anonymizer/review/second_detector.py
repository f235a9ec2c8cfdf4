"""The detector that searches the outputs for what is still visible."""

from typing import Any

import numpy as np

from modelyard.anonymizer.config import AnonymizeJob, SubjectConfig
from modelyard.anonymizer.detect.finder import Finder
from modelyard.console import log
from modelyard.data.media.regions import Detection
from modelyard.errors import InputError


class SecondDetector:
    """Searches as the job does, with its tiles and closer looks, for one subject's boxes."""

    def __init__(self, job: AnonymizeJob, detector: str) -> None:
        subject, self.every = job.review.subject, job.review.every
        people = {"bodies": job.bodies, "faces": job.faces}
        own = {"detector": detector, "threshold": job.review.threshold, "shape": "box"}
        search = (people | job.subjects).get(subject, SubjectConfig()).model_copy(update=own)
        only: dict[str, Any] = {"target": subject, "subjects": {}, subject: search}
        if subject not in people:
            only = {"target": "none", "subjects": {subject: search}}
        self._finder = Finder(job.model_copy(update=only))

    def __call__(self, pixels: np.ndarray, video: bool) -> list[Detection]:
        return self._finder([pixels], video).found


def open_second_detector(job: AnonymizeJob) -> tuple[SecondDetector | None, list[str]]:
    """The job's, if it has one, and a warning if the default one cannot be loaded."""
    named = job.review.detector
    if named is not None and named != "auto":
        try:
            return SecondDetector(job, named), []
        except InputError as error:
            raise InputError(f"review.detector: {_cause(error)}") from error
    # A detector that has searched the input would find little more in the output.
    names_faces = "detector" in job.faces.model_fields_set
    if named is None or not (names_faces if job.detections else job.target == "bodies"):
        return None, []
    try:
        return SecondDetector(job, job.faces.detector), []
    except InputError as error:
        warning = (
            f"The outputs were not searched for faces that are still visible. {_cause(error)}\n"
            "Give a downloaded one as review.detector=FILE.onnx, or set review.detector=null."
        )
        log.warning(warning)
        return None, [warning]


def _cause(error: InputError) -> str:
    """Without the advice, which is about the first detector's keys."""
    return str(error).partition("\n")[0]
