"""A run's checkpoints, as they appear."""

import time
from collections.abc import Iterator

from modelyard.console import log
from modelyard.runs.folder import RunFolder

_POLL_SECONDS = 0.5


def new_checkpoints(run: RunFolder, timeout: float) -> Iterator[int]:
    """The steps, oldest first, until the run is finished or none has come for `timeout` seconds."""
    seen: set[int] = set()
    deadline = time.monotonic() + timeout
    while True:
        finished = run.exists() and run.info()["status"] == "finished"
        if waiting := [step for step in run.checkpoints.steps() if step not in seen]:
            seen.add(waiting[0])
            yield waiting[0]
            deadline = time.monotonic() + timeout
        elif finished:
            return
        elif time.monotonic() > deadline:
            run.info()  # says so if this is no run at all
            log.warning(f"no new checkpoint in {run.path} for {timeout:g} s; giving up")
            return
        else:
            time.sleep(_POLL_SECONDS)
