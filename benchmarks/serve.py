"""`modelyard serve` under load, against batch prediction on the same images."""

import http.client
import io
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from harness import MODELYARD, SMOKE, alternate, main, measure
from PIL import Image
from results import ratio, record

from modelyard.serve.limits import Limits

CLIENTS, REQUESTS, ROUNDS = 16, 100 if SMOKE else 2000, 3
BAD_EVERY = 20
TOLERANCE = 1e-4  # of a probability, since a batch of another size rounds differently
TINY = ["task.model={name: test_resnet, pretrained: false}", "task.image_size=32", "train.steps=1"]
# What `predict` runs, without the seconds that its start and its first batch take.
BATCH = """
import json, sys, time, modelyard
model, paths = modelyard.load(sys.argv[1]), json.load(open(sys.argv[2]))
model.predict(paths[:32])
began = time.perf_counter()
results = model.predict(paths)
print(json.dumps({"seconds": time.perf_counter() - began, "results": results}))
"""


class Request(NamedTuple):
    body: bytes
    status: int
    """The one that it should get."""
    path: str = ""


def workload(folder: Path) -> list[Request]:
    photos = [Request(p.read_bytes(), 200, str(p)) for p in sorted(folder.glob("*/*/*.jpg"))]
    random.Random(0).shuffle(photos)
    Image.new("1", (15_000, 15_000)).save(bomb := io.BytesIO(), "PNG")
    cut = photos[0].body[: len(photos[0].body) // 2]
    bad = [Request(body, 400) for body in (b"", b"no image", cut, bomb.getvalue())]
    bad.append(Request(bytes(Limits.body_bytes + 1), 413))
    good, broken = itertools.cycle(photos), itertools.cycle(bad)
    return [next(good if number % BAD_EVERY else broken) for number in range(1, REQUESTS + 1)]


@contextmanager
def serving(run: Path) -> Iterator[tuple[int, int]]:
    """The server's port and process id."""
    command = [*MODELYARD, "serve", str(run), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("the server did not start")
            yield int(found[1]), server.pid
        finally:
            server.terminate()
            log = server.communicate()[1]
    if server.returncode:
        sys.exit(f"the server ended with status {server.returncode}:\n{log}")


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


class Answer(NamedTuple):
    request: Request
    status: int
    body: bytes
    seconds: float


def send_all(requests: list[Request], port: int, pid: int, memory: list[float]) -> list[Answer]:
    """Each client keeps a connection, and sends its next request once it has an answer."""
    waiting, answers = enumerate(requests, 1), []

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for number, request in waiting:
                began = time.perf_counter()
                connection.request("POST", "/predict", request.body)
                status, body = (response := connection.getresponse()).status, response.read()
                answers.append(Answer(request, status, body, time.perf_counter() - began))
                if number % (REQUESTS // 20) == 0:
                    memory.append(resident_mb(pid))

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return answers


def is_right(answer: Answer, expected: dict[str, Any]) -> bool:
    if answer.status != 200 or answer.request.status != 200:
        return answer.status == answer.request.status
    ours, theirs = json.loads(answer.body), expected[answer.request.path]
    gap = max(abs(ours["scores"][name] - score) for name, score in theirs["scores"].items())
    return ours.keys() == theirs.keys() and ours["label"] == theirs["label"] and gap < TOLERANCE


def load(data: Path) -> None:
    """16 clients on loopback send flower photos to the default model; 1 request in 20 is bad"""
    requests = workload(data / "flowers")
    paths = [request.path for request in requests if request.path]
    expected, answers, memory = dict[str, Any](), list[Answer](), list[float]()
    with tempfile.TemporaryDirectory() as scratch:
        run, listed = Path(scratch, "run"), Path(scratch, "paths.json")
        measure(*MODELYARD, "train", data / "flowers", "--out", run, *TINY * SMOKE)
        listed.write_text(json.dumps(paths))

        def batch() -> float:
            found = measure(sys.executable, "-c", BATCH, run, listed).result
            expected.update(zip(paths, found["results"], strict=True))
            return len(paths) / found["seconds"]

        def served() -> float:
            began = time.perf_counter()
            answers.extend(send_all(requests, port, pid, memory))
            return len(paths) / (time.perf_counter() - began)

        with serving(run) as (port, pid):
            rates = alternate(
                "good images", "a second", {"predict": batch, "serve": served}, ROUNDS
            )

    ratio("serve over predict", rates["serve"] / rates["predict"], "at least 0.85")
    wrong = sum(not is_right(answer, expected) for answer in answers)
    record(f"wrong answers among {len(answers):,}", "answers", wrong, target="0")
    for name, good in (("a good", True), ("a bad", False)):
        waits = (1000 * each.seconds for each in answers if bool(each.request.path) == good)
        record(f"wait for {name} request", "ms", *waits)
    quarter = len(memory) // 4
    parts = [memory[number * quarter :][:quarter] for number in range(4)]
    medians = [
        record(f"resident memory, quarter {number} of the requests", "MB", *part)
        for number, part in enumerate(parts, 1)
    ]
    ratio("memory, last quarter over second", medians[3] / medians[1], "flat")
    if wrong:
        sys.exit("the server gave wrong answers")


if __name__ == "__main__":
    main(load)
