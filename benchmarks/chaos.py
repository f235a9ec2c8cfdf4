"""Kills its own training children at random moments, and compares each run with an unbroken one.

chaos.py [--kills 100] [--ranks 1 2] [--seed 0]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from children import Command
from runs_helpers import TINY, assert_identical, photos

COMMAND = [
    *("train", "data", *TINY, "task.model.dropout=0.2", "checkpoint={every: 3, keep: 1}"),
    "task.augment={randaugment: 9, mixup: 0.4, cutmix: 1}",
    "train={steps: 60, batch_size: 8, log_every: 4, ema: 0.9}",
]


def launch(run: Path, ranks: int, rng: random.Random, longest: float) -> str | None:
    """Start the command and kill it. Returns when that was, or None if it finished first."""
    command = Command(*COMMAND, f"runtime.workers={rng.randrange(2)}", "--out", run, ranks=ranks)

    def running() -> bool:
        return all(child.is_alive() for child in command.children)

    time.sleep(rng.uniform(0, longest))
    if rng.random() < 0.4:  # saves are short, so some kills wait for one
        while running() and not any(run.glob("checkpoints/.*.partial")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.01))
    if running():
        victim = rng.choice(command.children)
        victim.kill()
        victim.join()
        saving = any(run.glob("checkpoints/.*.partial"))
        command.kill()  # as a launcher would
        if victim.exitcode:
            return "with a save unfinished" if saving else "at other moments"
    else:
        command.wait().ok()
    return None


def chaos(kills: int, ranks: int, rng: random.Random) -> Counter[str]:
    unbroken = Path(f"unbroken-{ranks}")
    Command("--version").wait()  # starts the fork server, which must not count below
    began = time.monotonic()
    Command(*COMMAND, "--out", unbroken, ranks=ranks).wait().ok()
    longest = (time.monotonic() - began) / 2
    tally: Counter[str] = Counter()
    while tally["kills"] < kills:
        run = Path(f"run-{ranks}-{tally['identical runs']}")
        while tally["kills"] < kills and (moment := launch(run, ranks, rng, longest)):
            tally.update(["kills", moment])
        Command(*COMMAND, "--out", run, ranks=ranks).wait().ok()
        assert_identical(run, unbroken)
        tally["identical runs"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["MODELYARD_CACHE"] = f"{scratch}/cache"
        photos(Path("data"), 90)
        for count in options.ranks:
            tally = chaos(options.kills, count, random.Random(options.seed))
            print(f"{count} rank(s): {dict(tally)}", flush=True)
