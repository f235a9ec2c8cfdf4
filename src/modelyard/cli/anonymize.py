"""The anonymize command."""

import json
from pathlib import Path
from typing import Any

import click

from modelyard.cli import completion
from modelyard.cli.group import PATH, command, device_option, dialect_option, given, trust_option
from modelyard.errors import InputError
from modelyard.tasks import registry


@command()
@click.argument(
    "arguments", nargs=-1, metavar="INPUT [KEY=VALUE]...", shell_complete=completion.arguments
)
@click.option(
    "--to", type=PATH, metavar="OUT", help="The folder to write into, or one file's name."
)
@click.option(
    "--target",
    type=click.Choice(["bodies", "faces", "both", "none"]),
    help="What to hide of people. The default is both.",
)
@click.option(
    "--also",
    multiple=True,
    metavar="SUBJECT",
    help="Hide this too: vehicles, plates, or another label of the detector.",
)
@click.option(
    "--method",
    type=click.Choice(["blur", "pixelate", "mask", "generate"]),
    help="How to hide it. The default is blur, or generate with --run.",
)
@click.option(
    "--boxes", is_flag=True, help="Cover boxes, not outlines and ellipses. It is quicker."
)
@click.option(
    "--run",
    "runs",
    type=PATH,
    multiple=True,
    metavar="RUN",
    help="generate: a generator's run or a DeepPrivacy2 checkpoint, for bodies, faces or each.",
)
@click.option(
    "--detections", type=PATH, metavar="COCO.json", help="Hide these instead of detecting people."
)
@click.option(
    "--corrections",
    type=PATH,
    metavar="FILE",
    help="review: apply what you saved on the review page.",
)
@click.option("--seed", type=click.IntRange(0), help="Chooses the generated people and the noise.")
@click.option(
    "--truncation",
    type=click.FloatRange(0, 2),
    help="generate: 0 is the mean look, 1 the full variety.  [default: 0.7]",
)
@click.option(
    "--multi-modal",
    is_flag=True,
    default=None,
    help="generate: truncate to one of 512 typical looks.",
)
@click.option("--start", metavar="TIME", help="video: start at this time, such as 90 or 1:30.")
@click.option("--end", metavar="TIME", help="video: end at this time.")
@click.option("--no-sound", is_flag=True, help="video: drop the sound.")
@click.option(
    "--review-originals", is_flag=True, help="review: show the originals on the review page."
)
@device_option
@click.option("--config", type=PATH, metavar="FILE", help="An anonymiser's config. Flags win.")
@dialect_option
@trust_option
def anonymize(
    arguments: tuple[str, ...],
    to: Path | None,
    also: tuple[str, ...],
    boxes: bool,
    no_sound: bool,
    config: Path | None,
    dialect: str | None,
    **flags: Any,
) -> None:
    """Hide the people in an image, a video or a folder.

    A detector can miss people: open review.html and look at the outputs before you share them.
    Other settings are keys, such as bodies.threshold=0.1 or faces.detector=centerface.onnx.

    \b
    modelyard anonymize photos --to blurred
    modelyard anonymize walk.mp4 --to masked.mp4 --method mask
    """
    from modelyard import api
    from modelyard.anonymizer.config import AnonymizeJob, key_of

    overrides = list(arguments)
    named = overrides and ("=" not in overrides[0] or Path(overrides[0]).exists())
    source = overrides.pop(0) if named else None
    if extra := [each for each in overrides if "=" not in each]:
        raise click.UsageError(f"give one INPUT, such as the folder that holds {extra[0]}")
    looks = given({name: flags.pop(name) for name in ("seed", "truncation", "multi_modal")})
    span = given({name: flags.pop(name) for name in ("start", "end")})
    overrides += [f"video.{name}={json.dumps(time)}" for name, time in span.items()]
    if {"bodies", "faces"} & set(also):
        raise click.UsageError("--target chooses bodies and faces, and --also adds other subjects")
    flags |= {"input": source, "output": to}
    job, _ = api.open_config([config or {"job": "anonymize"}], overrides, dialect)
    if not isinstance(job, AnonymizeJob):
        raise InputError(f"{config} is not an anonymiser's config, which has `job: anonymize`.")
    if also:
        job = job.replace(subjects=dict.fromkeys(also) | job.subjects)
    if no_sound:
        flags["video"] = job.video.replace(sound=False)
    keys = {each.partition("=")[0] for each in overrides}
    searches = {}
    for name, search in ({"bodies": job.bodies, "faces": job.faces} | job.subjects).items():
        changes: dict[str, Any] = {"shape": "box"} if boxes else {}
        key = key_of(name)
        if (flags["method"] or "method" in keys) and not keys & {key, f"{key}.method"}:
            changes["method"] = None  # --method wins over the file's per-subject methods
        searches[name] = search.replace(**changes)
    flags |= {
        "bodies": searches.pop("bodies"),
        "faces": searches.pop("faces"),
        "subjects": searches,
    }
    job = job.replace(**{key: value for key, value in flags.items() if value}, **looks)
    if looks.keys() - {"seed"} and "generate" not in map(job.method_for, job.searches):
        raise click.UsageError("--truncation and --multi-modal belong to --method generate")
    registry.job_runner(job).run(job)
