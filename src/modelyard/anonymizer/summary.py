"""What a command leaves to be said, on the review page and in its closing lines."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from modelyard.anonymizer.destination import Destination
from modelyard.console import log
from modelyard.errors import counted, listing

_EITHER = ""  # Earlier formats count faces and bodies together.
_NOUNS = {
    "bodies": ("body", "bodies"),
    "faces": ("face", "faces"),
    _EITHER: ("face or body", "faces or bodies"),
    "vehicles": ("vehicle", "vehicles"),
    "plates": ("plate", "plates"),
}


@dataclass
class Outcome:
    """What went wrong in a command."""

    stale: set[str] = field(default_factory=set)
    """The outputs that are due again, and have not been replaced."""
    failures: list[str] = field(default_factory=list)
    missing: Sequence[str] = ()
    """Warnings about default models that could not be loaded."""


def summarise(destination: Destination, outcome: Outcome, asked: Iterable[str]) -> None:
    """`asked` names the subjects that are hidden besides people."""
    names = {destination.name(item) for item in destination.items}
    written, too_small, hidden = 0, 0, Counter[str]()
    nobody, others, doubts, kept, with_misses = [], [], [], [], 0
    for record, _ in destination.records():
        if record.name in outcome.stale:
            continue
        if record.name not in names:
            others.append(record.name)
            continue
        written, too_small = written + 1, too_small + record.too_small
        hidden.update(record.subjects or {_EITHER: record.people})
        with_misses += bool(record.review.get("misses"))
        doubts += [f"{record.name}: {warning}" for warning in record.warnings]
        corrections = record.review.get("corrections", [])
        if shown := Counter(each["subject"] for each in corrections if each["action"] == "keep"):
            kept.append(f"{record.name}: {_listed(shown)}")
        if not record.people and not record.corrections:
            nobody.append(record.name)
    if not written:
        return
    log.info(
        f"Hid {_listed(hidden)} in {counted(written, 'file')}, written to {destination.folder}."
    )
    if kept:
        log.info(f"The corrections keep these visible:{listing(sorted(kept))}")
    if too_small:
        log.info(f"masked {counted(too_small, 'region')} too small for the generator")
    if nobody:
        log.warning(f"nobody was found, so nothing is hidden, in:{listing(sorted(nobody), 5)}")
    if unseen := [subject for subject in asked if not hidden[subject]]:
        log.warning(f"these subjects were found in no file: {', '.join(unseen)}")
    if others:
        log.warning(
            "these outputs of earlier commands are kept, and may have other settings:"
            + listing(sorted(others), 5)
        )
    if doubts:
        log.warning(f"check the corrections of these files:{listing(sorted(doubts))}")
    for warning in outcome.missing:  # The cause and the advice were given when it failed to load.
        log.warning(warning.partition("\n")[0])
    risk = "A detector can miss people."
    if with_misses:
        risk = f"{counted(with_misses, 'file has', 'files have')} likely misses."
    log.info(f"{risk} Review: {destination.review}")


def _listed(hidden: Mapping[str, int]) -> str:
    """Such as "2 bodies, 1 face and 3 dog regions"."""
    *first, last = [
        counted(hidden[subject], *_NOUNS.get(subject, (f"{subject} region",)))
        for subject in (*_NOUNS, *sorted(hidden.keys() - _NOUNS.keys()))
        if hidden.get(subject)
    ] or ["nothing"]
    return f"{', '.join(first)} and {last}" if first else last
