"""The commands that manage stored data: pack and cache."""

import json
import re
from pathlib import Path

import click

from modelyard.cli import completion
from modelyard.cli.group import as_json, command, new_folder_option
from modelyard.console import log


@command()
@click.argument("source", shell_complete=completion.paths)
@new_folder_option
@click.option(
    "--max-side",
    type=click.IntRange(1),
    metavar="PX",
    help="Reduce larger images to this short side.",
)
@click.option(
    "--shard-size",
    type=click.FloatRange(0, min_open=True),
    default=256,
    metavar="MB",
    show_default=True,
    help="The maximum size of a shard.",
)
@click.option(
    "--crops",
    metavar="HxW",
    help="Cut out people at this size, such as 288x160, from images with masks or COCO JSON.",
)
def pack(source: str, to: Path, max_side: int | None, shard_size: float, crops: str | None) -> None:
    """Write images as WebDataset tar shards.

    SOURCE is class folders, a CSV or other shards; with --crops, photos of people.
    """
    if crops is None:
        from modelyard.data.dataset.pack import pack

        counts = pack(source, to, max_side=max_side, shard_size=round(shard_size * 1e6))
    else:
        size = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", crops)
        if not size or max_side:
            raise click.UsageError("give --crops a size such as 288x160, and no --max-side")
        from modelyard.tasks.inpaint.data.pack import pack_crops

        counts = pack_crops(source, to, (int(size[1]), int(size[2])), round(shard_size * 1e6))
    log.info(f"wrote {', '.join(f'{n:,} {split}' for split, n in counts.items())} images to {to}")


@command()
@click.option("--clear", is_flag=True, help="Remove every entry. Running jobs repeat some work.")
@as_json
def cache(clear: bool, as_json: bool) -> None:
    """Show the cache, or clear it.

    It holds decoded images, tokenised text, frozen features and unpacked archives, and no
    downloaded model.
    MODELYARD_CACHE sets its folder, and MODELYARD_CACHE_GB its limit.
    """
    from modelyard.data.cache import Cache
    from modelyard.data.storage import archives
    from modelyard.runs.files import megabytes

    store = Cache()
    if clear:
        log.info(f"removed {megabytes(store.clear() + archives.clear())}")
    kinds = store.usage() | {"archives": archives.usage()}
    used = sum(kind["bytes"] for kind in kinds.values())
    if as_json:
        facts = {"folder": str(store.folder), "limit": store.bound, "bytes": used, "kinds": kinds}
        click.echo(json.dumps(facts))
        return
    click.echo(f"{store.folder}: {megabytes(used)} of at most {megabytes(store.bound)}")
    for name, kind in kinds.items():
        click.echo(f"  {name:<10}{megabytes(kind['bytes']):>12}{kind['entries']:>12,} entries")
