"""The demo command. Each task's module makes data and a config, then runs ordinary commands."""

import shlex
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from modelyard.cli.group import PATH, command, modelyard, overrides_argument, task_argument
from modelyard.console import log

if TYPE_CHECKING:
    from PIL.Image import Image


@command()
@task_argument
@overrides_argument
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The folder for the data, config and run.  [default: demo/TASK, or demo for classify]",
)
def demo(task: str, overrides: tuple[str, ...], out: Path | None) -> None:
    """Try a task without data of your own.

    It makes some images, writes a config, trains a small model and uses it.
    classify and anonymize download nothing. The others download one small model each.
    """
    out = out or Path("demo", "" if task == "classify" else task)
    config, run = import_module(f"{__name__}.{task}").show(out, overrides)
    log.info(f"\nChange it in {config}, or start your own with: modelyard init {task}")
    log.info(f"Open the report: {(run / 'report.html').resolve().as_uri()}")


def call(*arguments: object) -> None:
    """Show a command, and run it."""
    words = list(map(str, arguments))
    log.info(f"\n$ modelyard {shlex.join(words)}")
    modelyard.main(words, "modelyard", standalone_mode=False, obj=words)


def keep(path: Path, content: "str | Image") -> Path:
    """Write a file unless it is there, so that edits stay and a second demo resumes the first."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}")
        if isinstance(content, str):
            partial.write_text(content, "utf-8")
        else:
            content.save(partial)
        partial.replace(path)
    return path
