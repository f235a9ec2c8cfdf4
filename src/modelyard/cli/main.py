"""The entry point: turns failures into a few lines and an exit status."""

import atexit
import gc
import io
import signal
import sys
import traceback
from typing import NoReturn

import click

from modelyard import console
from modelyard.cli import (  # noqa: F401 (they add their commands)
    anonymize,
    audit,
    chat,
    configs,
    demos,
    models,
    operators,
    report,
    serve,
    storage,
    sweep,
    training,
)
from modelyard.cli.group import modelyard
from modelyard.cli.pipes import outlive_readers
from modelyard.errors import ModelyardError, Stopped

_BAD_PATH = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError


def _stop(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Importing torch creates a million long-lived objects, which the garbage collector would
    # scan repeatedly during the imports, and twice more at exit.
    gc.set_threshold(50_000)
    console.owns_process = True
    atexit.register(gc.freeze)
    # Outside the training loop there is nothing to save, but temporary files must go.
    signal.signal(signal.SIGTERM, _stop)
    outlive_readers()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_run(arguments))


def _run(arguments: list[str]) -> int:
    try:
        return modelyard.main(arguments, "modelyard", standalone_mode=False, obj=arguments) or 0
    except click.ClickException as error:
        error.show()
        if (
            isinstance(error, click.NoSuchOption)
            and error.ctx
            and "overrides" in {parameter.name for parameter in error.ctx.command.params}
        ):
            print("Config keys are set as KEY=VALUE, such as train.epochs=3.", file=sys.stderr)
        return error.exit_code
    except click.Abort:  # how click passes on Ctrl-C
        return 128 + signal.SIGINT
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        if isinstance(error, ModelyardError):
            if str(error):  # empty if another rank reports the error
                print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr)
            return error.exit_status
        if isinstance(error, _BAD_PATH) and error.filename:
            print(f"error: {error.filename}: {error.strerror}", file=sys.stderr)
            return 2
        hint = "" if isinstance(error, OSError) else "\nAdd --debug for the traceback."
        print(f"error: {type(error).__name__}: {error}{hint}", file=sys.stderr)
        return 1
