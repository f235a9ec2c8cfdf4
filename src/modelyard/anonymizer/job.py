"""Runs an anonymiser job: finds the pending files, processes them and reports the result."""

from collections.abc import Sequence
from pathlib import Path

import xxhash

from modelyard.anonymizer import settings
from modelyard.anonymizer.config import AnonymizeJob, CocoConfig
from modelyard.anonymizer.destination import Destination, Fingerprint, MediaFile, digest
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.review import corrections, page
from modelyard.anonymizer.review.corrections import FileCorrections
from modelyard.anonymizer.summary import Outcome, summarise
from modelyard.anonymizer.worker import Worker
from modelyard.console import advancing, log, progress
from modelyard.data.media.images import large_images
from modelyard.errors import InputError, SampleError, counted, listing


def check(job: AnonymizeJob) -> None:
    if job.input and job.output:
        destination = _destination(job)
        job = settings.with_defaults(job, destination.defaults)
        _given_corrections(job, destination)
    elif job.input and not Path(job.input).exists():
        raise InputError(f"{job.input} does not exist. Give an image, a video or a folder.")
    elif job.corrections:
        corrections.read(Path(job.corrections))
    Worker(job, _given(job, []))


@large_images()
def run(job: AnonymizeJob) -> None:
    destination = _destination(job)
    _Command(settings.with_defaults(job, destination.defaults), destination).run()


class _Command:
    """One command's work on a folder."""

    def __init__(self, job: AnonymizeJob, destination: Destination) -> None:
        self.job, self.destination = job, destination
        self.given = _given(job, destination.items)
        self.new_corrections = _given_corrections(job, destination)
        self.corrections: dict[str, FileCorrections] = {}
        self.settings = self._settings()
        self.outcome = Outcome()

    def run(self) -> None:
        destination, outcome = self.destination, self.outcome
        # A model that cannot be loaded must leave no new folder behind.
        worker = Worker(self.job, self.given) if destination.is_new else None
        with destination.claimed():
            self.corrections = corrections.merged(destination.corrections, self.new_corrections)
            pending = self._pending(destination.items)
            if pending:
                worker = worker or Worker(self.job, self.given)
                outcome.missing = worker.missing
                if worker.job is not self.job:
                    pending = self._go_without_models(pending, worker.job)
            destination.guard_edited(pending)
            self._guard_settings(pending)
            total = len(destination.items)
            if done := total - len(pending) - len(outcome.failures):
                log.info(f"{done:,} of {total:,} files are done already")
            if self.new_corrections:
                corrections.write(destination.corrections, self.corrections)
            if worker and pending:
                self._write_outputs(pending, worker)
            destination.export()
            page.write(self.job, destination, outcome)
        summarise(destination, outcome, self.job.subjects)
        if outcome.failures:
            message = f"nothing was written for these inputs:{listing(outcome.failures, None)}"
            if outcome.stale:
                message += "\nThese outputs of an earlier command are kept, and are out of date:"
            raise InputError(message + listing(sorted(outcome.stale)))

    def _settings(self) -> list[str]:
        """Digests of the settings. They hold `review_originals`, though that changes no output."""
        jobs = (self.job.model_copy(update={"review_originals": each}) for each in (False, True))
        corrected = bool(self.given and self.given.corrected)
        return [settings.fingerprint(each, corrected) for each in jobs]

    def _corrections(self, item: MediaFile) -> FileCorrections:
        name = self.destination.name(item)
        return self.corrections.get(name) or FileCorrections(name=name)

    def _fingerprint(self, item: MediaFile) -> Fingerprint:
        review = self.job.review
        # Only a second search that the user asks for is a reason to make an output again.
        is_asked = review.model_fields_set and review.detector
        second = xxhash.xxh3_64_hexdigest(ascii(dict(review)).encode()) if is_asked else ""
        return Fingerprint(self.settings, self._corrections(item).digest, second)

    def _pending(self, items: Sequence[MediaFile]) -> list[MediaFile]:
        is_done = self.destination.is_done
        with progress("checking earlier outputs", len(items), "files") as advance:
            return [e for e in advancing(items, advance) if not is_done(e, self._fingerprint(e))]

    def _go_without_models(
        self, pending: list[MediaFile], possible: AnonymizeJob
    ) -> list[MediaFile]:
        """What is still to do. What is made without a default model is redone once that loads."""
        lost = self.job.searches.keys() - possible.searches.keys()
        self.job = possible
        self.settings = self._settings()
        doable = []
        for item in self._pending(pending):
            record = self.destination.record(item)
            if record and any(mark["subject"] in lost for mark in record.review.get("marks", [])):
                self.outcome.stale.add(record.name)
                self.outcome.failures.append(
                    f"{item.source}: its output hides faces whose detector cannot be loaded now. "
                    "To replace it all the same, give --target bodies."
                )
            else:
                doable.append(item)
        return doable

    def _guard_settings(self, pending: Sequence[MediaFile]) -> None:
        """An option that is left out by mistake must not quietly uncover what was reviewed."""
        corrected, hidden = {each.name for each in self.new_corrections}, set()
        for item in pending:
            record = self.destination.record(item)
            if not record or record.made_from.startswith(tuple(self.settings)):
                continue
            if record.name in corrected and record.corrections != self._corrections(item).digest:
                raise InputError(
                    f"{record.name} was reviewed with other settings than this command has. Repeat "
                    "that command with all its options, and add --corrections. To change the "
                    "settings, first run this one without --corrections."
                )
            hidden |= {mark["subject"] for mark in record.review.get("marks", [])}
        if dropped := sorted(hidden - self.job.searches.keys()):
            log.warning(f"the outputs hid {' and '.join(dropped)}, and their new versions will not")

    def _write_outputs(self, pending: Sequence[MediaFile], worker: Worker) -> None:
        destination, outcome = self.destination, self.outcome
        log.info(f"anonymising {counted(len(pending), 'file')}")
        if replaced := {destination.name(item) for item in pending if item.target.exists()}:
            outputs = counted(len(replaced), "output")
            log.info(f"replacing {outputs} whose input, settings or corrections changed")
            # Mark them stale first, so that none looks current if this command is interrupted.
            outcome.stale |= replaced
            page.write(self.job, destination, outcome)
        with progress("anonymize", len(pending), "files") as advance:
            for item in pending:
                try:
                    self._write_output(item, worker)
                except InputError as error:
                    outcome.failures.append(str(error))
                advance(1)

    def _write_output(self, item: MediaFile, worker: Worker) -> None:
        destination, name, content = self.destination, self.destination.name(item), _content(item)
        if name not in self.corrections and (
            inherited := corrections.of_same_input(self.corrections.values(), name, content)
        ):
            log.info(f"{name} gets the boxes that were drawn on the same file under another name")
            self.corrections[name] = inherited
            corrections.write(destination.corrections, self.corrections)
        with destination.writing(item, self._fingerprint(item), content) as files:
            worker(item, self._corrections(item), *files)
        self.outcome.stale.discard(name)


def _given(job: AnonymizeJob, items: Sequence[MediaFile]) -> GivenDetections | None:
    if job.detections:
        return GivenDetections(job, Path(job.detections), items)
    if job.coco != CocoConfig():
        raise InputError("The keys under coco say how to read --detections, which is not given.")
    return None


def _given_corrections(job: AnonymizeJob, destination: Destination) -> list[FileCorrections]:
    if not job.corrections:
        return []
    is_video = {destination.name(item): item.is_video for item in destination.items}
    return corrections.given(Path(job.corrections), is_video)


def _destination(job: AnonymizeJob) -> Destination:
    if not job.input or not job.output:
        missing = "output" if job.input else "input"
        raise InputError(f"The {missing} is missing: modelyard anonymize INPUT --to OUT")
    given = [Path(each) for each in (job.detections, job.coco.images, job.corrections) if each]
    defaults = settings.values_of(type(job)())
    return Destination(Path(job.input), Path(job.output), defaults, given)


def _content(item: MediaFile) -> str:
    try:
        if not item.source.is_file():
            raise SampleError(f"{item.source}: a broken link, or not a plain file")
        return digest(item.source)
    except OSError as error:
        raise SampleError(f"{item.source}: {error.strerror}") from error
