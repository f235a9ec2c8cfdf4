"""The commands of every task. Each imports what it needs as it runs, so `--help` is instant."""

import json
import os
import re
from pathlib import Path
from typing import Any

import click

from modelyard.cli import output
from modelyard.cli.group import (
    PATH,
    as_json,
    checkpoint_option,
    command,
    config_arguments,
    dialect_option,
    overrides_argument,
    split_arguments,
    trust_option,
    weights_option,
)
from modelyard.console import is_main, log
from modelyard.errors import InputError


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


@command(foreign_flags=True)
@config_arguments
@click.option("--out", type=PATH, metavar="RUN", help="The run folder.  [default: runs/NAME]")
@click.option("--nproc", type=click.IntRange(1), default=1, help="Processes on this machine.")
@dialect_option
@trust_option
@click.pass_obj
def train(
    line: list[str], arguments: tuple[str, ...], out: Path | None, nproc: int, dialect: str | None
) -> int:
    """Train a model. The same command resumes it.

    CONFIG is a file of ours, or of Model Garden, MindSpeed-MM, LLaMA-Factory, pOps or
    DeepPrivacy2, whose own flags work too. FOLDER holds one folder of images for each class, with
    or without train/ and val/ above them; a CSV of paths and labels, or shards, will do as well.

    \b
    modelyard train photos --out run
    modelyard train photos task.model=resnet50 task.tune=full train.epochs=10
    """
    from modelyard import api
    from modelyard.config.job import JobConfig

    sources, overrides = split_arguments(arguments)
    launching = nproc > 1 and "LOCAL_RANK" not in os.environ
    with output.silence(launching):  # rank 0 will say it all again
        config, reading = api.open_config(sources, overrides, dialect)
    if isinstance(config, JobConfig):
        raise InputError(f"{sources[0]} trains nothing. Run it with: {config.command}")
    if launching:
        from modelyard.cli.launch import launch

        return launch(line, nproc)
    if nproc > 1 and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise click.UsageError("under torchrun, give --nproc-per-node to torchrun, not --nproc")
    stem = Path(sources[0]).absolute().stem if sources else ""
    name = re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"
    asked = reading.translation
    out = out or Path(asked.out or f"runs/{name}")
    if asked.action == "train":
        api.train(config, out)
    elif asked.action == "export":
        _export(out, **asked.arguments)
    else:
        _evaluate(
            out, tuple(api.eval_overrides(config)), watch=asked.action == "watch", **asked.arguments
        )
    return 0


@command(foreign_flags=True)
@config_arguments
@click.option("--no-data", is_flag=True, help="Check the config alone: no data, model or network.")
@dialect_option
@trust_option
@as_json
def check(arguments: tuple[str, ...], no_data: bool, dialect: str | None, as_json: bool) -> None:
    """Check the config and the data, and try one batch."""
    from modelyard import api
    from modelyard.config.job import JobConfig

    with output.notes() as notes:
        config, reading = api.open_config(*split_arguments(arguments), dialect)
        if reading.honoured:
            log.info(f"honoured from this {reading.dialect} config: {', '.join(reading.honoured)}")
        if no_data:
            pass
        elif isinstance(config, JobConfig):
            config.check()
        else:
            config = api.check(config)
    if as_json:
        result = {"dialect": reading.dialect, "config": config.model_dump(mode="json")}
        click.echo(json.dumps(result | {"notes": notes}))
    else:
        log.info("no errors found")


@command("eval")
@click.argument("run", type=PATH)
@overrides_argument
@checkpoint_option
@weights_option
@click.option(
    "--watch", is_flag=True, help="Score each checkpoint as it appears, to the run's end."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long --watch waits for a checkpoint.  [default: 3600]",
)
@trust_option
@as_json
def evaluate(run: Path, overrides: tuple[str, ...], **options: Any) -> None:
    """Score a run on its held-out data, or on other data: task.data.val=FOLDER."""
    if options["watch"] and options["checkpoint"] is not None:
        raise click.UsageError("--watch scores every checkpoint; leave out --checkpoint")
    if options["timeout"] is not None and not options["watch"]:
        raise click.UsageError("--timeout belongs to --watch")
    _evaluate(run, overrides, **_given(options))


def _evaluate(
    run: Path, overrides: tuple[str, ...], watch: bool, as_json: bool = False, **options: Any
) -> None:
    from modelyard import api

    if watch:
        for step, scores in api.watch(run, overrides, **options):
            if is_main():
                table = f"step {step:,}\n{output.score_table(scores)}"
                click.echo(json.dumps({"step": step, "scores": scores}) if as_json else table)
        return
    scores = api.evaluate(run, overrides, **options)
    if is_main():
        click.echo(json.dumps(scores) if as_json else output.score_table(scores))


@command(foreign_flags=True)
@click.argument("arguments", nargs=-1, required=True, metavar="RUN|EXPORT INPUT...")
@click.option("--to", type=PATH, metavar="DIR", help="Also write predictions.csv and .jsonl here.")
@click.option("--prompt", metavar="TEXT", help="vlm, operator: the question or the instruction.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="vlm: the longest answer.")
@click.option(
    "--seed", type=click.IntRange(0), multiple=True, help="operator, anonymize: repeatable."
)
@click.option("--guidance", type=click.FloatRange(0), multiple=True, help="operator: repeatable.")
@click.option("--steps", type=click.IntRange(1, 1000), help="operator: denoising steps.")
@click.option("--drop", metavar="SLOT", multiple=True, help="operator: let it invent this input.")
@click.option("--gallery", type=PATH, metavar="DIR", help="operator: show the nearest pictures.")
@click.option("--decoder", metavar="MODEL", help="operator: render with this diffusers pipeline.")
@click.option("--ip-adapter", metavar="MODEL", help="operator: the decoder's IP-Adapter weights.")
@click.option("--truncation", type=click.FloatRange(0, 1), help="anonymize: 0 is the mean look.")
@click.option("--multi-modal", is_flag=True, default=None, help="anonymize: one of 512 mean looks.")
@checkpoint_option
@weights_option
@trust_option
@as_json
def predict(arguments: tuple[str, ...], to: Path | None, as_json: bool, **options: Any) -> None:
    """Use a trained model. An INPUT is an image, a folder, or a JSONL file of records.

    In the place of RUN and INPUT, it also takes a pOps inference config, with its overrides.
    """
    from modelyard import api
    from modelyard.config.job import JobConfig

    (model, *inputs), options = arguments, _given(options)
    if model.startswith("--") or (api.is_config(model) and Path(model).is_file()):
        config, _ = api.open_config(*split_arguments(arguments), None)
        if not isinstance(config, JobConfig):
            raise InputError("that config is for training. Train it, and give predict the run.")
        if options or to or as_json:
            raise click.UsageError("with a config, set its keys instead of these options")
        return config.run()
    if flags := [each for each in inputs if each.startswith("--")]:
        raise click.NoSuchOption(flags[0])
    if not inputs and "prompt" not in options:
        raise click.UsageError("Missing argument 'INPUT...'.")
    predictor = api.load(model, **options, **_given({"to": to}))
    output.predictions(predictor.stream(list(map(Path, inputs))), to, as_json)


@command()
@click.argument("run", type=PATH)
@click.option("--to", type=PATH, metavar="DIR", required=True, help="A new or empty folder.")
@click.option(
    "--format",
    type=click.Choice(["safetensors", "onnx", "hf", "pops"]),
    default="safetensors",
    show_default=True,
    help="hf is a folder that timm, transformers or peft loads; pops is learned_prior.pth.",
)
@click.option(
    "--merge", is_flag=True, default=None, help="hf: fold an adapter into its base model."
)
@trust_option
@checkpoint_option
@weights_option
def export(run: Path, to: Path, **choice: Any) -> None:
    """Write a run's model, with its labels and preprocessing."""
    _export(run, to, **_given(choice))


def _export(run: Path, to: Path | str, **options: Any) -> None:
    from modelyard import api

    api.export(run, to := Path(to), **options)
    log.info(f"wrote {', '.join(sorted(str(path) for path in to.iterdir()))}")


@command(foreign_flags=True)
@config_arguments
@dialect_option
def convert(arguments: tuple[str, ...], dialect: str | None) -> None:
    """Print a config as one native YAML file, with every key."""
    from modelyard import api
    from modelyard.config.dump import to_yaml

    click.echo(to_yaml(api.open_config(*split_arguments(arguments), dialect)[0]), nl=False)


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
@click.option(
    "--crops",
    metavar="HxW",
    help="Cut out people at this size, such as 288x160, from images with masks or COCO JSON.",
)
def pack(source: str, to: Path, max_side: int | None, shard_size: float, crops: str | None) -> None:
    """Write class folders, a CSV, other shards or people's crops as WebDataset tar shards."""
    if crops is None:
        from modelyard.data.pack import pack

        counts = pack(source, to, max_side=max_side, shard_size=round(shard_size * 1e6))
    else:
        size = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", crops)
        if not size or max_side:
            raise click.UsageError("give --crops a size such as 288x160, and no --max-side")
        from modelyard.tasks.anonymize.crops import pack_crops

        counts = pack_crops(source, to, (int(size[1]), int(size[2])), round(shard_size * 1e6))
    log.info(f"wrote {', '.join(f'{n:,} {split}' for split, n in counts.items())} images to {to}")


@command()
@click.argument("task", default="classify")
def schema(task: str) -> None:
    """Print the JSON Schema of a task's config."""
    from modelyard.engine.config import Config
    from modelyard.tasks import registry

    result = Config[registry.config_class(task)].model_json_schema()  # type: ignore[misc]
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
