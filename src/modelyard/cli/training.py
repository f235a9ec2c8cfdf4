"""The commands that run the engine: train, check and eval."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from modelyard.cli import output
from modelyard.cli.group import (
    PATH,
    as_json,
    checkpoint_option,
    command,
    config_arguments,
    device_option,
    dialect_option,
    given,
    overrides_argument,
    split_arguments,
    trust_option,
    weights_option,
    with_device,
)
from modelyard.cli.models import write_export
from modelyard.config.signed import unsigned
from modelyard.console import is_main, log
from modelyard.errors import InputError
from modelyard.tasks import registry

out_option = click.option(
    "--out", type=PATH, metavar="RUN", help="The run folder.  [default: runs/NAME]"
)

if TYPE_CHECKING:
    from modelyard.config.job import JobConfig
    from modelyard.dialects.loading import LoadedConfig
    from modelyard.engine.config import Config


def _open_config(
    sources: list[str], overrides: list[str], dialect: str | None, device: str | None
) -> "tuple[Config[Any] | JobConfig, LoadedConfig]":
    from modelyard import api
    from modelyard.config.job import JobConfig

    config, reading = api.open_config(sources, overrides, dialect)
    if device is None:
        return config, reading
    if isinstance(config, JobConfig):
        return config.replace(device=device), reading
    if reading.dialect == "pops" and device in ("cuda", "cuda:0"):
        device = "auto"  # This is pOps' own flag with its default, which also runs without a GPU.
    return config.replace(runtime=config.runtime.replace(device=device)), reading


def _usual_folder(sources: list[str], asked: str | None) -> Path:
    """The run folder that another trainer's config asks for, or else runs/CONFIG_NAME."""
    stem = Path(unsigned(sources[0])).absolute().stem if sources else ""
    return Path(asked or "runs/" + (re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"))


@command(unknown_flags=True)
@config_arguments
@out_option
@click.option("--nproc", type=click.IntRange(1), default=1, help="Processes on this machine.")
@device_option
@dialect_option
@trust_option
@click.pass_obj
def train(
    line: list[str],
    arguments: tuple[str, ...],
    out: Path | None,
    nproc: int,
    device: str | None,
    dialect: str | None,
) -> int:
    """Train a model. The same command resumes it.

    A classifier needs only FOLDER, which holds one folder of images for each class, with or
    without splits above them. A table, a labelling tool's export, a zip file or shards will do as
    well.

    The other tasks need a CONFIG, which `modelyard init TASK` writes. It may also be a file of
    Model Garden, MindSpeed-MM, LLaMA-Factory, pOps or DeepPrivacy2, whose own flags work too.

    \b
    modelyard train photos --out run
    modelyard train photos task.model=resnet50 task.tune=full train.epochs=10
    modelyard train vlm.yaml task.lora.rank=16 --out run
    """
    from modelyard import api
    from modelyard.config.job import JobConfig

    sources, overrides = split_arguments(arguments)
    launching = nproc > 1 and "LOCAL_RANK" not in os.environ
    with output.silence(launching):  # rank 0 logs the same messages
        config, reading = _open_config(sources, overrides, dialect, device)
    if isinstance(config, JobConfig):
        raise InputError(f"{sources[0]} trains nothing. Run it with: {config.command}")
    if launching:
        from modelyard.cli.nproc import launch

        return launch(line, nproc)
    if nproc > 1 and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise click.UsageError("under torchrun, give --nproc-per-node to torchrun, not --nproc")
    asked = reading.translation
    out = out or _usual_folder(sources, asked.out)
    if asked.action == "train":
        api.train(config, out)
    elif asked.action == "follow":
        from modelyard.api.training import train_from_each_checkpoint

        train_from_each_checkpoint(config, out, **asked.arguments)
    elif asked.action == "export":
        write_export(out, **asked.arguments)
    else:
        _evaluate(out, api.eval_overrides(config), watch=asked.action == "watch", **asked.arguments)
    return 0


@command(unknown_flags=True)
@config_arguments
@out_option
@click.option("--no-data", is_flag=True, help="Check the config alone: no data, model or network.")
@device_option
@dialect_option
@trust_option
@as_json
def check(
    arguments: tuple[str, ...],
    out: Path | None,
    no_data: bool,
    device: str | None,
    dialect: str | None,
    as_json: bool,
) -> None:
    """Check a config and its data, and try one batch.

    It does what train does before step 1. Give it the same --out to check that folder too.
    """
    from modelyard import api
    from modelyard.config.job import JobConfig

    if out and no_data:
        raise click.UsageError("--no-data checks no run folder, so it takes no --out")
    sources, overrides = split_arguments(arguments)
    with output.notes() as notes:
        config, reading = _open_config(sources, overrides, dialect, device)
        if reading.honoured:
            log.info(f"honoured from this {reading.dialect} config: {', '.join(reading.honoured)}")
        if no_data:
            pass
        elif isinstance(config, JobConfig):
            registry.job_runner(config).check(config)
        else:
            config = api.check(config, out or _usual_folder(sources, reading.translation.out))
    if as_json:
        result = {"dialect": reading.dialect, "config": config.model_dump(mode="json")}
        click.echo(json.dumps(result | {"notes": notes}))
    else:
        log.info("no errors found")


@command("eval")
@click.argument("run", type=PATH, metavar="RUN|EXPORT [DATA]")
@overrides_argument
@click.option(
    "--to", type=PATH, metavar="DIR", help="A new folder, for a report and a row for each sample."
)
@click.option("--routine", metavar="NAME", help="multitask: the routine that DATA is for.")
@device_option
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
def evaluate(run: Path, overrides: tuple[str, ...], device: str | None, **options: Any) -> None:
    """Score a model on held-out or new data.

    Without DATA, a run is scored on its own held-out data. An export needs labelled DATA.

    A language model may also be hf://OWNER/NAME, a folder of transformers or peft, or a config,
    whose model is scored as it is before training.
    """
    if overrides and ("=" not in overrides[0] or _is_location(overrides[0])):
        options["data"], overrides = overrides[0], overrides[1:]
    if options["watch"] and options["to"]:
        raise click.UsageError("--to is for one evaluation; leave out --watch")
    if options["watch"] and options["checkpoint"] is not None:
        raise click.UsageError("--watch scores every checkpoint; leave out --checkpoint")
    if options["timeout"] is not None and not options["watch"]:
        raise click.UsageError("--timeout belongs to --watch")
    _evaluate(run, with_device(overrides, device), **given(options))


def _is_location(text: str) -> bool:
    return "://" in text.partition("=")[0] or os.path.exists(text)  # noqa: PTH110


def _evaluate(
    run: Path, overrides: list[str], watch: bool, as_json: bool = False, **options: Any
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
        if to := options.get("to"):
            output.announce(to)
