"""Detecting, correcting and redacting the subjects in one photo or video, and writing it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from modelyard.anonymizer import detections_file
from modelyard.anonymizer.config import AnonymizeJob, key_of
from modelyard.anonymizer.destination import MediaFile, OutputRecord
from modelyard.anonymizer.detect.finder import Finder, Findings
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.media.photo import Photo
from modelyard.anonymizer.redact import Redactor
from modelyard.anonymizer.review.corrections import FileCorrections
from modelyard.anonymizer.review.file_review import FileReview
from modelyard.anonymizer.review.second_detector import open_second_detector
from modelyard.data.media.regions import Detection
from modelyard.errors import InputError, import_extra


def _require_model_files(job: AnonymizeJob, detects: bool) -> None:
    """Refuse a wrong path at once. Each model that is loaded before it would take seconds."""
    named = [("review.detector", job.review.detector)]
    if detects:
        named += [(f"{key_of(name)}.detector", s.detector) for name, s in job.searches.items()]
        if any(job.shape_of(subject) == "outline" for subject in job.searches):
            named.append(("segmenter", job.segmenter))
    for key, name in named:
        path = Path(name or "")
        # A name on the Hub has at most two parts.
        if (path.is_absolute() or path.suffix == ".onnx" or path.parts[2:]) and not path.exists():
            raise InputError(f"{key}: there is no such file or folder: {name}")
    if "generate" in map(job.method_for, job.searches):
        for run in job.runs:
            if not Path(run).exists():
                raise InputError(
                    f"--run: {run} does not exist. Give a run, an export or a checkpoint."
                )


class Worker:
    """Anonymises one file at a time, with detectors and generators that it loads once."""

    def __init__(self, job: AnonymizeJob, given: GivenDetections | None) -> None:
        _require_model_files(job, detects=given is None)
        if job.device not in ("auto", "cpu"):  # Refuse a missing device even if no model uses it.
            from modelyard.engine.device.hardware import choose_device

            choose_device(job.device)
        self.source = given or Finder(job)
        finder = self.source if isinstance(self.source, Finder) else None
        self.job = finder.job if finder else job
        """The job, without the default models that could not be loaded."""
        self.redact = Redactor(self.job)
        self.second, missing = open_second_detector(job)
        self.missing = [*(finder.missing if finder else []), *missing]
        """Warnings about the default models that could not be loaded."""

    def __call__(
        self,
        item: MediaFile,
        corrections: FileCorrections,
        output: Path,
        record: OutputRecord,
        found: TextIO,
    ) -> None:
        """Write the output and its COCO images, and fill in its record."""
        review = FileReview(record, corrections, self.second)
        (self._video if item.is_video else self._photo)(item, output, review, found)
        review.finish()

    def _photo(self, item: MediaFile, output: Path, review: FileReview, found: TextIO) -> None:
        still = Photo(item.source)
        size = still.pixels.shape[1], still.pixels.shape[0]
        if isinstance(self.source, Finder):
            findings = self.source(still.views, video=False)
        else:
            entries = self.source.names.photo(item)
            findings = Findings(self.source.detections(entries, size, still.turn), [])
        numbered = [replace(each, identity=number) for number, each in enumerate(findings.found, 1)]
        people = review.correct(numbered, size)
        redaction = self.redact(still.pixels, people, item.name)
        still.save(output, redaction.changed)
        review.record.too_small = redaction.too_small
        review.look_for_misses(findings.weak, lambda: still.pixels, redaction.changed)
        _note(found, item, size, people)

    def _video(self, item: MediaFile, output: Path, review: FileReview, found: TextIO) -> None:
        import_extra("av", "anonymize", f"Reading {item.source.name}")
        from modelyard.anonymizer.video.clip import Frame, rewrite  # which needs PyAV

        record, config, was_empty = review.record, self.job.video, False
        span = {"searched_seconds": [config.start, config.end]} if config.is_cut else {}

        def edit(frame: Frame) -> tuple[np.ndarray, np.ndarray] | None:
            nonlocal was_empty
            people, result = review.correct(frame.people, frame.size, frame.time), None
            if people:
                pixels = frame.pixels().copy()
                redaction = self.redact(pixels, people, item.name, record.frames)
                record.too_small += redaction.too_small
                review.look_for_misses(frame.weak, lambda: pixels, redaction.changed)
                result = pixels, redaction.changed
            else:
                review.look_for_misses(frame.weak, frame.pixels)
                if not was_empty:
                    record.empty.append([frame.time, frame.time])
                record.empty[-1][1] = frame.time
            seen = [person for person in people if not person.bridged]
            if not record.frames:
                record.review["start"] = frame.time
                _note(found, item, frame.size, seen, frame=frame.number, **span)
            elif seen:
                _note(found, item, frame.size, seen, frame=frame.number)
            record.frames, was_empty = record.frames + 1, not people
            return result

        rewrite(item, output, config, self.source, edit)


def _note(
    found: TextIO, item: MediaFile, size: tuple[int, int], people: Sequence[Detection], **more: Any
) -> None:
    image = {"file_name": item.name, "width": size[0], "height": size[1], **more}
    annotations = [detections_file.annotation(person, *size) for person in people]
    print(json.dumps(image | {"people": annotations}), file=found)
