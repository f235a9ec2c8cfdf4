"""The commands of operators."""

from pathlib import Path
from typing import Any

import click

from modelyard.cli import output
from modelyard.cli.group import PATH, as_json, command, device_option, given, new_folder_option
from modelyard.console import log


@command()
@click.argument("mode", type=click.Choice(["texture", "scene", "union", "mixed"]))
@click.argument("objects", type=PATH)
@click.argument("backgrounds", type=PATH, required=False)
@new_folder_option
@click.option(
    "--per-object",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Partners of each training object.",
)
@click.option(
    "--held-out",
    type=click.IntRange(0),
    default=36,
    show_default=True,
    help="The most objects held out: a third for val, the rest for test.",
)
@click.option(
    "--grid",
    type=click.IntRange(1),
    default=6,
    show_default=True,
    help="Partners of each held-out object.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Decides the pairing."
)
def pairs(mode: str, objects: Path, backgrounds: Path | None, to: Path, **options: int) -> None:
    """Build an operator's examples from cut-outs and backgrounds.

    OBJECTS holds RGBA cut-outs, or scenes/ with masks/. BACKGROUNDS holds the textures or the
    backgrounds, which for scene and union are by default OBJECTS' scenes. Each is a folder or a
    tar file, with or without train/ and val/. mixed makes both a texture and a scene target for
    each pair, with an instruction that says which.
    """
    from modelyard.tasks.operator.data.pairs import build_pairs

    counts = build_pairs(mode, objects, backgrounds, to, **options)
    log.info(f"wrote {', '.join(f'{n:,} {split}' for split, n in counts.items())} pairs to {to}")


@command()
@click.argument("tree")
@click.option(
    "--operator",
    "operators",
    metavar="NAME=RUN",
    multiple=True,
    help="A run, an export or a learned_prior.pth; repeatable.",
)
@click.option("--base", metavar="MODEL", help="The prior that a learned_prior.pth was tuned from.")
@click.option(
    "--to",
    type=PATH,
    metavar="DIR",
    help="Write predictions.csv and .jsonl here, and any images.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    multiple=True,
    help="Each gives another result; repeatable.  [default: 0]",
)
@click.option(
    "--guidance",
    type=click.FloatRange(0),
    multiple=True,
    help="Above 1, the outermost operator follows its inputs more closely; repeatable.",
)
@click.option("--steps", type=click.IntRange(1, 1000), help="Denoising steps; 1 gives the mean.")
@click.option("--gallery", type=PATH, metavar="DIR", help="Show the nearest of these images.")
@click.option(
    "--decoder", metavar="MODEL", help="Render with this diffusers pipeline, or with none."
)
@click.option("--ip-adapter", metavar="MODEL", help="The decoder's IP-Adapter weights.")
@device_option
@as_json
def compose(
    tree: str, operators: tuple[str, ...], base: str | None, as_json: bool, **options: Any
) -> None:
    """Run a tree of operators. A folder stands for each image in it, and _ for a dropped input.

    Without an --operator of that name, texture, scene, union and instruct are pOps' published
    operators, and --to draws their results with Kandinsky 2.2.

    \b
    modelyard compose 'texture(a.jpg, b.jpg)' --to out
    modelyard compose 'scene(texture(a.jpg, b.jpg), c.jpg)' --gallery photos --to out \\
        --operator scene=runs/scene --operator texture=runs/texture
    """
    from modelyard.tasks.operator.compose.tree import parse

    parse(tree)  # before torch is imported, so that a typo is shown at once
    sources = {}
    for text in operators:
        name, _, path = text.partition("=")
        if not (name and path) or name in sources:
            raise click.UsageError(f"give each --operator once, as NAME=RUN, not {text!r}")
        sources[name] = {"path": path} | ({"base": base} if base else {})
    if base and not any(source["path"].endswith(".pth") for source in sources.values()):
        raise click.UsageError("--base belongs to a learned_prior.pth; a run knows its own")
    if not (as_json or options["to"] or options["gallery"] or options["decoder"]):
        raise click.UsageError("the result is an embedding. Add --to DIR, --gallery DIR or --json.")
    from modelyard.tasks.operator.compose.composer import Composer, job_of

    composer = Composer(job_of(tree, sources, **given(options)))
    output.predictions(composer.results(), options["to"], as_json)
