"""Messages and progress, on standard error: a live bar on a terminal, plain lines elsewhere."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LINE_SECONDS = 10


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_main():
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            # sys.stderr is looked up each time because a live bar replaces it.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log = logging.getLogger("modelyard")
log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show how far a piece of work is. Call the yielded function with each amount finished."""
    began = shown = time.monotonic()
    first = done

    def status() -> str:
        rate = (done - first) / max(time.monotonic() - began, 1e-9)
        left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
        return f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"

    bar = None
    if _is_main() and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        text = [TextColumn(form, markup=False) for form in (title, "{task.description}")]
        # No refresh thread: loader workers are forked while the bar is up.
        bar = Progress(
            text[0],
            BarColumn(),
            text[1],
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        row = bar.add_task(status(), total=total, completed=done)
        bar.start()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown < (0.1 if bar else _LINE_SECONDS):
            return
        shown = time.monotonic()
        if bar:
            bar.update(row, completed=done, description=status(), refresh=True)
        else:
            log.info(f"{title}: {status()}")

    try:
        yield advance
    finally:
        if bar:
            bar.stop()
