"""Opening the generator for each subject."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.console import log
from modelyard.errors import InputError
from modelyard.tasks.inpaint.checkpoint.config import CheckpointConfig, is_checkpoint

if TYPE_CHECKING:
    from modelyard.tasks.inpaint.inpainter import Inpainter


def open_inpainters(job: AnonymizeJob) -> "dict[str, Inpainter]":
    wanted = [subject for subject in job.searches if job.method_for(subject) == "generate"]
    settings = {subject: getattr(job.generator, subject) for subject in wanted}
    inpainters: dict[str, Inpainter] = {}
    # Runs come first, since a checkpoint that does not tell its subject takes one that is left.
    for run in sorted(map(Path, job.runs), key=is_checkpoint) if wanted else ():
        left = {subject: each for subject, each in settings.items() if subject not in inpainters}
        inpainter = _open_inpainter(run, job.device, left)
        subject: str = inpainter.subject
        if inpainters.setdefault(subject, inpainter) is not inpainter:
            raise InputError(f"{run} is a second generator for {subject}. Give one.")
        if subject in settings and not inpainter.crop:
            inpainter.crop = settings[subject].crop
            if settings[subject].model_dump(exclude_none=True, exclude={"crop"}):
                log.info(f"{run} has its own settings. Of generator.{subject}, only crop applies.")
    for subject in wanted:
        if subject not in inpainters and (subject != "faces" or _needs_faces(job, inpainters)):
            given = f"The run paints {', '.join(inpainters)}. " if inpainters else ""
            raise InputError(
                f"{given}Generating {subject} needs a generator trained on them, and none is "
                "shipped. Give --run with a run or a DeepPrivacy2 checkpoint, change --target, or "
                f"choose blur, pixelate or mask with --method or {subject}.method."
            )
    if "faces" in wanted and "faces" not in inpainters:
        log.info("Faces have no generator: each is repainted with its body, or else blurred.")
    if len(job.runs) > len(wanted):
        log.warning(f"not every run is used: {' and '.join(wanted) or 'nothing'} will be generated")
    return {subject: each for subject, each in inpainters.items() if subject in wanted}


def _needs_faces(job: AnonymizeJob, inpainters: Mapping[str, object]) -> bool:
    """A generator for bodies paints their faces too, unless the user asked for more."""
    return job.faces.method == "generate" or (job.asks_for_faces and "bodies" not in inpainters)


def _open_inpainter(run: Path, device: str, given: Mapping[str, CheckpointConfig]) -> "Inpainter":
    from modelyard.tasks.inpaint.inpainter import Inpainter  # which needs torch

    return Inpainter.open(run, device, given)
