"""The command that talks with a language or vision-language model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from modelyard.cli.group import (
    PATH,
    checkpoint_option,
    command,
    device_option,
    given,
    overrides_argument,
    precision_option,
    sampling_options,
    trust_option,
    weights_option,
)
from modelyard.console import log
from modelyard.errors import InputError

if TYPE_CHECKING:
    from modelyard.tasks.vlm.chat import Chat

_COMMANDS = (
    "/attach FILE adds an image, a video or audio to your next message, /clear starts again, and "
    "/exit or Ctrl-D ends."
)
_ENDINGS = ("/exit", "/quit", "exit", "quit")
_MAX_NEW_TOKENS = 512


@command(task="vlm")
@click.argument("model", type=PATH)
@overrides_argument
@click.option("--system", metavar="TEXT", help="The system text, in place of the model's.")
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    help=f"The longest answer.  [default: {_MAX_NEW_TOKENS}]",
)
@sampling_options
@click.option("--seed", type=click.IntRange(0), help="For sampling.  [default: 0]")
@precision_option
@device_option
@checkpoint_option
@weights_option
@trust_option
def chat(model: Path, overrides: tuple[str, ...], system: str | None, **options: Any) -> None:
    """Talk with a vlm, a line at a time.

    /attach FILE adds an image, a video or audio to your next message, /clear starts again, and
    exit or Ctrl-D ends.

    MODEL is a run, an export, hf://OWNER/NAME, a folder of transformers or peft, or
    LLaMA-Factory's inference file, with its overrides.
    """
    conversation = _open(model, overrides, system, given(options))
    interactive = sys.stdin.isatty()
    if interactive:
        log.info(_COMMANDS)
    for line in _lines(interactive):
        if line.lower() in _ENDINGS:
            break
        try:
            _take(conversation, line)
        except (InputError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            log.warning(str(error) or "That turn was interrupted, and is forgotten.")


def _open(
    model: Path, overrides: tuple[str, ...], system: str | None, options: dict[str, Any]
) -> "Chat":
    from modelyard.api.loading import open_predictor
    from modelyard.api.sources import find_model
    from modelyard.runs.weights import read_card
    from modelyard.tasks.vlm.chat import Chat

    source = find_model(model, overrides)
    if not source.task and (task := read_card(source.path).get("task", "vlm")) != "vlm":
        raise InputError(f"{model} is a model of the task {task}, and cannot chat. Use predict.")
    predictor: Any = open_predictor(source, **options)
    if not source.sampling and "max_new_tokens" not in options:
        return Chat(predictor, system, _MAX_NEW_TOKENS)
    return Chat(predictor, system)


def _lines(interactive: bool) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` a history)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _take(conversation: "Chat", line: str) -> None:
    word, _, rest = line.partition(" ")
    if line == "/clear":
        conversation.clear()
    elif line in ("/help", "/attach"):
        log.info(_COMMANDS)
    elif word == "/attach":
        conversation.attach(file := Path(rest.strip().strip("'\"")).expanduser())
        log.info(f"{file.name} goes with your next message.")
    elif word.startswith("/") and word[1:].isalpha():
        raise InputError(f"{line:.40} is no command. {_COMMANDS}")
    else:
        try:
            whole = conversation.ask(line, lambda text: click.echo(text, nl=False))
        finally:
            click.echo()
        if not whole:
            log.warning("The answer was cut off. --max-new-tokens allows a longer one.")
