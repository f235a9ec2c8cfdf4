"""Detecting and redacting the people in one photo or video, and writing it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np

from modelyard.anonymizer import detections_file, review
from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.destination import MediaFile, OutputRecord
from modelyard.anonymizer.detect.finder import Finder
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.media.photo import Photo
from modelyard.anonymizer.redact import Redactor
from modelyard.data.media.regions import Detection
from modelyard.errors import import_extra


class Worker:
    """Anonymises one file at a time, with detectors and generators that it loads once."""

    def __init__(self, job: AnonymizeJob, given: GivenDetections | None) -> None:
        if job.device not in ("auto", "cpu"):  # Refuse a missing device even if no model uses it.
            from modelyard.engine.device.hardware import choose_device

            choose_device(job.device)
        self.source = given or Finder(job)
        self.job = self.source.job if isinstance(self.source, Finder) else job
        """The job, without the default models that could not be loaded."""
        self.redact = Redactor(self.job)

    def photo(self, item: MediaFile, output: Path, record: OutputRecord, found: TextIO) -> None:
        still = Photo(item.source)
        height, width = still.pixels.shape[:2]
        if isinstance(self.source, Finder):
            people = self.source(still.views, video=False).found
        else:
            entries = self.source.names.photo(item)
            people = self.source.detections(entries, (width, height), still.turn)
        people = [replace(person, identity=number) for number, person in enumerate(people, 1)]
        redaction = self.redact(still.pixels, people, item.name)
        still.save(output, redaction.changed)
        record.people, record.too_small = len(redaction.regions), redaction.too_small
        original = still.views[0] if self.job.review_originals else None
        review.add_preview(record, still.pixels, redaction, original)
        _note(found, item, (width, height), people)

    def video(self, item: MediaFile, output: Path, record: OutputRecord, found: TextIO) -> None:
        import_extra("av", "anonymize", f"Reading {item.source.name}")
        from modelyard.anonymizer.video.clip import Frame, rewrite  # which needs PyAV

        was_empty = False

        def edit(frame: Frame) -> tuple[np.ndarray, np.ndarray] | None:
            nonlocal was_empty
            people, result = frame.people, None
            if people:
                result = self._frame(item, record, frame.pixels(), people, frame.time)
            else:
                if not was_empty:
                    record.empty.append([frame.time, frame.time])
                record.empty[-1][1] = frame.time
            seen = [person for person in people if not person.bridged]
            if seen or not record.frames:
                _note(found, item, frame.size, seen, frame=frame.number)
            record.frames, was_empty = record.frames + 1, not people
            return result

        rewrite(item, output, self.job.video, self.source, edit)

    def _frame(
        self,
        item: MediaFile,
        record: OutputRecord,
        shown: np.ndarray,
        people: list[Detection],
        time: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        pixels = shown.copy()
        redaction = self.redact(pixels, people, item.name, record.frames)
        record.people = max(record.people, *(person.identity or 0 for person in people))
        record.too_small += redaction.too_small
        record.bridged += any(person.bridged for person in people)
        review.add_preview(
            record, pixels, redaction, shown if self.job.review_originals else None, time
        )
        return pixels, redaction.changed


def _note(
    found: TextIO, item: MediaFile, size: tuple[int, int], people: Sequence[Detection], **more: int
) -> None:
    image = {"file_name": item.name, "width": size[0], "height": size[1], **more}
    annotations = [detections_file.annotation(person, *size) for person in people]
    print(json.dumps(image | {"people": annotations}), file=found)
