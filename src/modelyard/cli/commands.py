"""The commands. Each imports what it needs as it runs, so that `--help` is instant."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from modelyard import __version__
from modelyard.cli import output
from modelyard.console import is_main, log

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)


def _checkpoint(_context: object, _option: object, value: str | None) -> str | int | None:
    if value is None or value in ("best", "last"):
        return value
    if not value.isdecimal():
        raise click.BadParameter("give best, last or a step number")
    return int(value)


debug = click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
config_argument = click.argument("source", metavar="CONFIG|FOLDER")
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
checkpoint_option = click.option(
    "--checkpoint",
    metavar="best|last|N",
    callback=_checkpoint,
    help="Use a checkpoint instead of the final weights.",
)
weights_option = click.option(
    "--weights", type=click.Choice(["ema", "raw"]), help="Use the averaged or the raw weights."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="%(prog)s %(version)s")
@debug
def modelyard() -> None:
    """Train vision models from one config file, or from a folder of photos."""


def command(name: str | None = None) -> Decorator:
    return lambda function: modelyard.command(name)(debug(function))


@command()
@config_argument
@overrides_argument
@click.option("--out", type=PATH, metavar="RUN", help="The run folder.  [default: runs/NAME]")
@click.option("--nproc", type=click.IntRange(1), default=1, help="Processes on this machine.")
@click.pass_obj
def train(
    arguments: list[str], source: str, overrides: tuple[str, ...], out: Path | None, nproc: int
) -> int:
    """Train a model. The same command resumes it.

    CONFIG is a YAML file. FOLDER holds one folder of images for each class, with or without
    train/ and val/ above them; a CSV of paths and labels, or tar shards, will do as well.

    \b
    modelyard train photos --out run
    modelyard train photos task.model=resnet50 task.tune=full train.epochs=10
    """
    from modelyard import api

    config = api.load_config(source, overrides)
    if nproc > 1 and "LOCAL_RANK" not in os.environ:
        from modelyard.cli.launch import launch

        return launch(arguments, nproc)
    if nproc > 1 and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise click.UsageError("under torchrun, give --nproc-per-node to torchrun, not --nproc")
    name = re.sub(r"[^\w.-]+", "-", Path(source).absolute().stem).strip("-.") or "run"
    api.train(config, out or Path("runs", name))
    return 0


@command()
@config_argument
@overrides_argument
@click.option("--no-data", is_flag=True, help="Check the config alone: no data, model or network.")
@as_json
def check(source: str, overrides: tuple[str, ...], no_data: bool, as_json: bool) -> None:
    """Check the config and the data, and try one batch."""
    from modelyard import api

    with output.notes() as notes:
        config = api.load_config(source, overrides)
        if not no_data:
            config = api.check(config)
    if as_json:
        result = {"dialect": "native", "config": config.model_dump(mode="json"), "notes": notes}
        click.echo(json.dumps(result))
    else:
        log.info("no errors found")


@command("eval")
@click.argument("run", type=PATH)
@overrides_argument
@checkpoint_option
@weights_option
@as_json
def evaluate(run: Path, overrides: tuple[str, ...], as_json: bool, **choice: Any) -> None:
    """Score a run on its held-out data, or on other data: task.data.val=FOLDER."""
    from modelyard import api

    scores = api.evaluate(run, overrides, **choice)
    if is_main():
        click.echo(json.dumps(scores) if as_json else output.score_table(scores))


@command()
@click.argument("model", type=PATH, metavar="RUN|EXPORT")
@click.argument("inputs", type=PATH, nargs=-1, required=True, metavar="INPUT...")
@click.option("--to", type=PATH, metavar="DIR", help="Also write predictions.csv and .jsonl here.")
@checkpoint_option
@weights_option
@as_json
def predict(
    model: Path, inputs: tuple[Path, ...], to: Path | None, as_json: bool, **choice: Any
) -> None:
    """Label images. An INPUT is an image, a folder, or a JSONL file of {"image": path}."""
    from modelyard import api

    output.predictions(api.load(model, **choice).stream(inputs), to, as_json)


@command()
@click.argument("run", type=PATH)
@click.option("--to", type=PATH, metavar="DIR", required=True, help="A new or empty folder.")
@click.option(
    "--format",
    type=click.Choice(["safetensors", "onnx", "hf"]),
    default="safetensors",
    show_default=True,
    help="hf is a Hugging Face model folder that timm loads.",
)
@checkpoint_option
@weights_option
def export(run: Path, to: Path, **choice: Any) -> None:
    """Write a run's model, with its labels and preprocessing."""
    from modelyard import api

    api.export(run, to, **choice)
    log.info(f"wrote {', '.join(sorted(str(path) for path in to.iterdir()))}")


@command()
@config_argument
@overrides_argument
def convert(source: str, overrides: tuple[str, ...]) -> None:
    """Print a config as one native YAML file, with every key."""
    from modelyard import api
    from modelyard.config.dump import to_yaml

    click.echo(to_yaml(api.load_config(source, overrides)), nl=False)


@command()
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--to", type=PATH, metavar="FILE", help="[default: RUN/report.html, or report.html]")
def report(runs: tuple[Path, ...], to: Path | None) -> None:
    """Write one HTML report. Several runs are compared."""
    from modelyard.runs.folder import RunFolder
    from modelyard.runs.view import write_report

    folders = [RunFolder(run) for run in runs]
    to = to or (folders[0].report if len(folders) == 1 else Path("report.html"))
    for folder in folders:
        folder.info()  # refuses what is not a run before anything is made
    to.parent.mkdir(parents=True, exist_ok=True)
    write_report(folders, to)
    log.info(f"wrote {to}")


@command()
@click.argument("source")
@click.option("--to", type=PATH, metavar="DIR", required=True, help="A new or empty folder.")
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
    help="The most that one shard holds.",
)
def pack(source: str, to: Path, max_side: int | None, shard_size: float) -> None:
    """Write class folders, a CSV or other shards as WebDataset tar shards."""
    from modelyard.data.pack import pack

    counts = pack(source, to, max_side=max_side, shard_size=round(shard_size * 1e6))
    log.info(f"wrote {', '.join(f'{n:,} {split}' for split, n in counts.items())} images to {to}")


@command()
def schema() -> None:
    """Print the config's JSON Schema."""
    from modelyard.engine.config import Config
    from modelyard.tasks.classify.config import ClassifyConfig

    result = Config[ClassifyConfig].model_json_schema()
    result["title"] = "modelyard config"
    result["properties"]["extends"] = {
        "description": "Config files to start from, relative to this one.",
        "type": ["string", "array"],
    }
    click.echo(json.dumps(result, indent=2))


@command()
@click.argument("task", type=click.Choice(["classify"]), default="classify", expose_value=False)
@click.option("--out", type=PATH, default="demo", show_default=True, help="Where it all goes.")
def demo(out: Path) -> None:
    """Train on handwritten digits, with no download."""
    from modelyard.cli.demo import run_demo

    run_demo(out)
