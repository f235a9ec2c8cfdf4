"""The real command, with a clock on its steps and scores. Prints a line a step, and then JSON.

    probe.py [--no-loading] [--at-step=N] train ...

--no-loading repeats the first batch. --at-step=N starts as if N steps had been taken. Either way
the run is stopped by SIGTERM after `PROBE_STEPS` steps, if that variable is set.
"""

import json
import os
import signal
import sys
import time
from typing import Any

from torch.distributed.tensor import DTensor

from modelyard.cli.main import main
from modelyard.engine.feed import Feed
from modelyard.engine.loop import Loop
from modelyard.engine.scorer import Scorer

WARM_UP = 2
options = dict(a.partition("=")[::2] for a in sys.argv[1:] if a.startswith(("--no-l", "--at-s")))
ends: list[float] = []
result: dict[str, Any] = {"curve": []}
step, take, go_to, evaluate = Loop._step, Feed.take, Loop.go_to, Scorer.evaluate


def timed_step(loop: Loop) -> None:
    step(loop)
    if loop.setup.feed.hardware.device.type != "cpu":
        loop.journal.flush(loop.progress)  # waits for the device
    ends.append(time.perf_counter())
    print("step", flush=True)
    if len(ends) > WARM_UP:
        samples = (len(ends) - WARM_UP) * loop.config.train.batch_size
        result["rate"] = samples / (ends[-1] - ends[WARM_UP - 1])
    if len(ends) == 1:
        held = loop.learner.tensors().values()
        local = [t.to_local() if isinstance(t, DTensor) else t for t in held]
        result["state_bytes"] = sum(t.untyped_storage().nbytes() for t in local)
    if str(len(ends)) == os.environ.get("PROBE_STEPS"):
        os.kill(os.getpid(), signal.SIGTERM)


def timed_evaluation(scorer: Scorer, names: list[str], progress: Any) -> bool:
    best = evaluate(scorer, names, progress)
    seconds = time.time() - float(os.environ.get("BENCH_BEGAN", 0))
    result["curve"].append(
        [seconds, progress.evaluated["results"]["val"]["values"].get("accuracy")]
    )
    return best


def first_batch(feed: Feed, *arguments: Any, kept: list[Any] = []) -> Any:  # noqa: B006
    if not kept:
        kept.append(take(feed, *arguments))
        feed.close()
    return kept[0]


def jump(loop: Loop, start: int | None) -> None:
    go_to(loop, start)
    if start is None:
        loop.progress.step = loop.progress.draws["train"] = int(options["--at-step"])


if __name__ == "__main__":
    Loop._step, Scorer.evaluate = timed_step, timed_evaluation
    if "--no-loading" in options:
        Feed.take = first_batch
    if "--at-step" in options:
        Loop.go_to = jump
    try:
        main(sys.argv[1 + len(options) :])
    finally:
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(result))
