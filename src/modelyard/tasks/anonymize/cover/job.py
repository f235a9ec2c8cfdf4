"""Running an anonymiser's config: what is left to do, and what came of it."""

import json
from pathlib import Path
from typing import Any

import xxhash

from modelyard import __version__
from modelyard.console import log, progress
from modelyard.errors import InputError, SampleError, listing
from modelyard.runs.files import write_text
from modelyard.tasks.anonymize.cover import review
from modelyard.tasks.anonymize.cover.config import AnonymizeJob
from modelyard.tasks.anonymize.cover.destination import Destination, Item, digest
from modelyard.tasks.anonymize.cover.worker import Worker

_MODEL_FILES = (".safetensors", ".onnx", ".bin", "config.json")


def check(job: AnonymizeJob) -> None:
    if job.input and job.output:
        _destination(job)
    elif job.input and not Path(job.input).exists():
        raise InputError(f"{job.input} does not exist. Give an image, a video or a folder.")
    Worker(job, [])


def run(job: AnonymizeJob) -> None:
    destination, settings = _destination(job), _settings(job)
    pending = []
    with progress("checking earlier outputs", len(destination.items), "files") as advance:
        for item in destination.items:
            pending += [] if destination.is_done(item, settings) else [item]
            advance(1)
    if done := len(destination.items) - len(pending):
        log.info(f"{done:,} of {len(destination.items):,} files are done already")
    worker = Worker(job, destination.items) if pending else None
    failures = []
    with destination.claimed(), progress("anonymize", len(pending), "files") as advance:
        # All at once, so that none is left to pass for new if this is interrupted.
        if stale := sum(destination.discard(item) for item in pending):
            log.info(f"replacing {stale:,} outputs whose input or settings have changed")
        for item in pending:
            assert worker
            try:
                with destination.writing(item, settings + _content(item)) as files:
                    (worker.video if item.is_video else worker.photo)(item, *files)
            except InputError as error:
                failures.append(str(error))
            advance(1)
        destination.export()
        records = (record for record, _ in destination.records())
        write_text(destination.review, review.render(job, records, failures, destination.left_out))
    _summarise(destination)
    if failures:
        raise InputError(f"these inputs have no output:{listing(failures, None)}")


def _destination(job: AnonymizeJob) -> Destination:
    if not job.input or not job.output:
        missing = "output" if job.input else "input"
        raise InputError(f"The {missing} is missing: modelyard anonymize INPUT --to OUT")
    given = [Path(job.detections)] if job.detections else []
    return Destination(Path(job.input), Path(job.output), given)


def _content(item: Item) -> str:
    try:
        if not item.source.is_file():
            raise SampleError(f"{item.source}: a broken link, or not a plain file")
        return digest(item.source)
    except OSError as error:
        raise SampleError(f"{item.source}: {error.strerror}") from error


def _settings(job: AnonymizeJob) -> str:
    """A digest of all that shapes an output, but for its input."""
    parts: list[Any] = [__version__, job.model_dump(exclude={"input", "output"})]
    parts += [
        "threshold" in search.model_fields_set for search in job.searches.values() if job.detections
    ]
    named = [job.detections, *job.runs, *(search.detector for search in job.searches.values())]
    for path in map(Path, filter(None, named)):
        if path.is_file():
            parts.append(digest(path))
        weights = [each for each in sorted(path.rglob("*")) if each.name.endswith(_MODEL_FILES)]
        parts += [(each.stat().st_size, each.stat().st_mtime_ns) for each in weights]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _summarise(destination: Destination) -> None:
    names = {destination.name(item) for item in destination.items}
    written, people, too_small, originals = 0, 0, 0, False
    nobody, others = [], []
    for record, _ in destination.records():
        originals |= any(len(c["pictures"]) > 1 or c["score"] is None for c in record.cards)
        if record.name not in names:
            others.append(record.name)
            continue
        written, people = written + 1, people + record.people
        too_small += record.too_small
        nobody += [] if record.people else [record.name]
    log.info(
        f"{destination.folder}: {written:,} written, with {people:,} detections or tracks covered"
    )
    if too_small:
        log.info(f"masked {too_small:,} regions that are too small for the generator")
    if nobody:
        log.warning(f"nobody was found, so nothing is covered, in:{listing(sorted(nobody), 5)}")
    if others:
        log.info(f"{len(others):,} outputs of earlier commands are there too")
    if originals:
        log.warning("the review page and the hidden folder beside it show the originals")
    log.info(f"A detector can miss people. Review: {destination.review}")
