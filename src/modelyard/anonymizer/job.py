"""Runs an anonymiser job: finds the pending files, processes them and reports the result."""

from collections.abc import Collection, Sequence
from pathlib import Path

from modelyard.anonymizer import review, settings
from modelyard.anonymizer.config import AnonymizeJob, CocoConfig
from modelyard.anonymizer.destination import Destination, MediaFile, digest
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.worker import Worker
from modelyard.console import advancing, log, progress
from modelyard.data.media.images import large_images
from modelyard.errors import InputError, SampleError, counted, listing
from modelyard.runs.files import write_text


def check(job: AnonymizeJob) -> None:
    if job.input and job.output:
        job = settings.with_defaults(job, _destination(job).defaults)
    elif job.input and not Path(job.input).exists():
        raise InputError(f"{job.input} does not exist. Give an image, a video or a folder.")
    Worker(job, _given(job, []))


@large_images()
def run(job: AnonymizeJob) -> None:
    destination = _destination(job)
    job = settings.with_defaults(job, destination.defaults)
    given = _given(job, destination.items)
    fingerprint = settings.fingerprint(job, corrected=bool(given and given.corrected))
    # A model that cannot be loaded must leave no new folder behind.
    worker = Worker(job, given) if destination.is_new else None
    failures = []
    with destination.claimed():
        pending = _pending(destination, fingerprint)
        stale = {destination.name(item) for item in pending if item.target.exists()}
        if pending:
            worker = worker or Worker(job, given)
            if worker.job is not job:
                # A default model is missing. What was made without it is redone once it loads.
                job = worker.job
                fingerprint = settings.fingerprint(job)
                pending = [item for item in pending if not destination.is_done(item, fingerprint)]
                stale.intersection_update(map(destination.name, pending))
            log.info(f"anonymising {counted(len(pending), 'file')}")
        if stale:
            log.info(f"replacing {counted(len(stale), 'output')} whose input or settings changed")
            # Mark them stale first, so that none looks current if this command is interrupted.
            _write_review(job, destination, [], stale)
        with progress("anonymize", len(pending), "files") as advance:
            for item in pending:
                assert worker
                try:
                    with destination.writing(item, fingerprint, _content(item)) as files:
                        (worker.video if item.is_video else worker.photo)(item, *files)
                    stale.discard(destination.name(item))
                except InputError as error:
                    failures.append(str(error))
                advance(1)
        destination.export()
        _write_review(job, destination, failures, stale)
    _summarise(destination, stale)
    if failures:
        message = f"nothing was written for these inputs:{listing(failures, None)}"
        if stale:
            message += "\nThese outputs of an earlier command are kept, and are out of date:"
        raise InputError(message + listing(sorted(stale)))


def _given(job: AnonymizeJob, items: Sequence[MediaFile]) -> GivenDetections | None:
    if job.detections:
        return GivenDetections(job, Path(job.detections), items)
    if job.coco != CocoConfig():
        raise InputError("The keys under coco say how to read --detections, which is not given.")
    return None


def _pending(destination: Destination, fingerprint: str) -> list[MediaFile]:
    with progress("checking earlier outputs", len(destination.items), "files") as advance:
        items = advancing(destination.items, advance)
        pending = [item for item in items if not destination.is_done(item, fingerprint)]
    if done := len(destination.items) - len(pending):
        log.info(f"{done:,} of {len(destination.items):,} files are done already")
    return pending


def _write_review(
    job: AnonymizeJob, destination: Destination, failures: Sequence[str], stale: Collection[str]
) -> None:
    records = (record for record, _ in destination.records())
    current = {destination.name(item) for item in destination.items}.difference(stale)
    page = review.render(job, records, failures, destination.left_out, current, stale)
    write_text(destination.review, page)


def _destination(job: AnonymizeJob) -> Destination:
    if not job.input or not job.output:
        missing = "output" if job.input else "input"
        raise InputError(f"The {missing} is missing: modelyard anonymize INPUT --to OUT")
    given = [Path(each) for each in (job.detections, job.coco.images) if each]
    defaults = settings.values_of(type(job)())
    return Destination(Path(job.input), Path(job.output), defaults, given)


def _content(item: MediaFile) -> str:
    try:
        if not item.source.is_file():
            raise SampleError(f"{item.source}: a broken link, or not a plain file")
        return digest(item.source)
    except OSError as error:
        raise SampleError(f"{item.source}: {error.strerror}") from error


def _summarise(destination: Destination, stale: Collection[str]) -> None:
    names = {destination.name(item) for item in destination.items}
    written, people, too_small, originals = 0, 0, 0, False
    nobody, others = [], []
    for record, _ in destination.records():
        originals |= any(len(c["pictures"]) > 1 or c["score"] is None for c in record.cards)
        if record.name in stale:
            continue
        if record.name not in names:
            others.append(record.name)
            continue
        written, people = written + 1, people + record.people
        too_small += record.too_small
        if not record.people:
            nobody.append(record.name)
    hidden = counted(people, "face or body", "faces or bodies")
    log.info(f"Hid {hidden} in {counted(written, 'file')}, written to {destination.folder}.")
    if too_small:
        log.info(f"masked {counted(too_small, 'region')} too small for the generator")
    if nobody:
        log.warning(f"nobody was found, so nothing is hidden, in:{listing(sorted(nobody), 5)}")
    if others:
        log.warning(
            "these outputs of earlier commands are kept, and may have other settings:"
            + listing(sorted(others), 5)
        )
    if originals:
        log.warning("the review page and the hidden folder beside it show the originals")
    log.info(f"A detector can miss people. Review: {destination.review}")
