"""The command group, and the arguments and options that several commands share."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from modelyard import __version__
from modelyard.cli import completion
from modelyard.cli.help import write_commands, write_options
from modelyard.config import trust
from modelyard.console import log

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)
_FILE_FLAGS = ("--config_file", "--config_path")  # Model Garden's and pOps'
# Whoever repeats one of these probably expects both values to count.
_FOR_BOTH = {
    "--prompt": "For several, give predict a JSONL file with a record for each.",
    "--target": "For bodies and faces, give --target both.",
    "--detections": "Merge the files into one.",
}


def _checkpoint(_context: object, _option: object, value: str | None) -> str | int | None:
    if value is None or value in ("best", "last"):
        return value
    if not value.isdecimal():
        raise click.BadParameter("give best, last or a step number, and the run's folder as RUN")
    return int(value)


def _trust(_context: object, _option: object, value: bool) -> None:
    if value:
        os.environ[trust.VARIABLE] = "1"


debug = click.option("--debug", is_flag=True, expose_value=False, help="other: show tracebacks.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
config_arguments = click.argument(
    "arguments",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="CONFIG|FOLDER [KEY=VALUE]...",
    shell_complete=completion.arguments,
)
dialect_option = click.option(
    "--dialect",
    metavar="NAME",
    shell_complete=completion.dialects,
    help="other: the trainer that the config is for, if it cannot be detected.",
)
trust_option = click.option(
    "--trust-code",
    is_flag=True,
    expose_value=False,
    callback=_trust,
    help="other: run code that comes with a model.",
)
overrides_argument = click.argument(
    "overrides", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=completion.overrides
)
task_argument = click.argument(
    "task",
    type=click.Choice(["classify", "multitask", "vlm", "anonymize", "operator"]),
    default="classify",
)
checkpoint_option = click.option(
    "--checkpoint",
    metavar="best|last|N",
    callback=_checkpoint,
    shell_complete=completion.checkpoints,
    help="other: use a checkpoint instead of the final weights.",
)


class _Device(click.Choice):
    """The kinds of device, and a GPU by its number."""

    def convert(self, value: Any, *arguments: Any) -> str:  # type: ignore[override]
        return value if re.fullmatch(r"cuda:\d{1,4}", value) else super().convert(value, *arguments)


device_option = click.option(
    "--device",
    type=_Device(["auto", "cpu", "cuda", "mps"]),
    help="Where the models run; cuda:N is one GPU.  [default: auto]",
)
new_folder_option = click.option(
    "--to", type=PATH, metavar="DIR", required=True, help="A new or empty folder."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16"]),
    help="vlm: compute in this precision, instead of the run's.",
)
unknown_rate_option = click.option(
    "--unknown-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="classify, multitask: the share of ordinary images that may be called unknown.",
)
weights_option = click.option(
    "--weights",
    type=click.Choice(["ema", "raw"]),
    help="other: use the averaged or the raw weights.",
)


def sampling_options(function: Callable[..., Any]) -> Callable[..., Any]:
    options = {
        "--repetition-penalty": (
            click.FloatRange(0, min_open=True),
            "above 1, avoid earlier tokens",
        ),
        "--top-k": (click.IntRange(1), "sample among so many of the likeliest tokens"),
        "--top-p": (click.FloatRange(0, 1), "sample among the likeliest tokens that sum to this"),
        "--temperature": (click.FloatRange(0), "above 0, sample tokens; the default is greedy"),
    }
    for flag, (kind, text) in options.items():
        function = click.option(flag, type=kind, help=f"vlm: {text}.")(function)
    return function


class _Group(click.Group):
    """Lists the commands in the order in which they are needed."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self, formatter)


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def modelyard() -> None:
    """Train vision and multimodal models from one config file, or from a folder of photos.

    \b
    modelyard demo                     # try it without data
    modelyard train photos --out run   # photos has a folder for each class
    modelyard COMMAND --help
    """


class _Command(click.Command):
    """Lists its options under headings, and drops no repeated option in silence."""

    task: str | None = None
    """The only task that the command is for, if any."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = filter(None, (each.get_help_record(ctx) for each in options))
        write_options(records, self.task, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, order = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for option, count in Counter(order).items():
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and count > 1 and not ctx.resilient_parsing:
                flag = option.opts[0]
                warning = f"{flag} is given {count} times, and only the last is used."
                log.warning(f"{warning} {_FOR_BOTH.get(flag, '')}".rstrip())
        return rest


def command(
    name: str | None = None, unknown_flags: bool = False, task: str | None = None
) -> Decorator:
    """With `unknown_flags`, other trainers' flags arrive among the arguments."""
    settings = {"ignore_unknown_options": unknown_flags}

    def add(function: Callable[..., Any]) -> _Command:
        made = click.command(name, _Command, context_settings=settings)(function)
        made.task = task
        modelyard.add_command(made)
        return debug(made)

    return add


def with_device(overrides: Sequence[str], device: str | None) -> list[str]:
    """For a command that reads a config, `--device` is an override, and wins over the others."""
    return [*overrides, f"runtime.device={device}"] if device else list(overrides)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The config's files, and the overrides, in which each flag has the form `--name=value`."""
    sources, overrides, rest = list[str](), list[str](), list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument.startswith("--") and "=" not in argument:
            bare = not rest or rest[0].startswith("--")
            argument += "=true" if bare else f"={rest.pop(0)}"
        name, equals, value = argument.partition("=")
        if name in _FILE_FLAGS:
            sources.append(value)
        elif not sources and not name.startswith("--") and not (equals and overrides):
            sources.append(argument)
        else:
            overrides.append(argument)
    if not sources and not overrides:
        raise click.UsageError("Missing argument 'CONFIG|FOLDER'.")
    return sources, overrides
