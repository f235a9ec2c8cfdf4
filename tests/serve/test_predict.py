"""/predict answers as `predict` does, and bad requests cost nobody else anything."""

import asyncio
import base64
import gc
import json
import re
import select
import shutil
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import children
import httpx
import pytest
from PIL import Image
from serve_helpers import PATIENCE, blank, serving, until, unvisited_url

import modelyard
from modelyard.cli.main import _run
from modelyard.engine.task import Predictor
from modelyard.serve import server as life

STORED = Path(__file__).parents[1] / "stored/0.2.0"
RUN = STORED / "photos/finished"
PHOTOS = sorted(STORED.glob("data/photos/*/00[0-5].jpg"))
PHOTO = PHOTOS[0].read_bytes()
LIMITS = {"body_bytes": 100_000, "pixels": 1_000_000, "queue": 8}


@pytest.fixture(scope="module")
def shared():
    with serving(RUN, limits=LIMITS) as client:
        yield client


@pytest.fixture
def server(shared):
    """After any test, the server has nothing left over, and goes on."""
    yield shared
    until(lambda: shared.queued() == 0)
    assert shared.post("/predict", content=PHOTO).status_code == 200


def rough(value):
    """A batch of another size rounds differently."""
    if isinstance(value, dict):
        return {key: mock.ANY if key == "input" else rough(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(rough, value))
    return pytest.approx(value, abs=1e-4, rel=1e-5) if isinstance(value, float) else value


def form(*files):
    return [("file", (f"{number}.jpg", data)) for number, data in enumerate(files)]


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("photos/stopped", {"checkpoint": 2, "device": "cpu"}),
        ("photos/export", {}),
        ("classify/export", {}),
        ("private/export", {}),
    ],
    ids=["checkpoint", "safetensors", "hf", "onnx"],
)
def test_a_body_gets_what_predict_prints(path, options, capsys):
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert _run(["predict", str(STORED / path), str(PHOTOS[0]), "--json", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    with serving(STORED / path, **options) as client:
        for kind in ("image/jpeg", "application/x-www-form-urlencoded", "multipart/form-data"):
            response = client.post("/predict", content=PHOTO, headers={"Content-Type": kind})
            assert response.json() == printed | {"input": "<body>"}


def test_a_mask_is_the_file_that_predict_writes(here):
    (expected,) = modelyard.load(STORED / "multitask/export", to=here).predict(PHOTOS[0])
    with serving(STORED / "multitask/export") as client:
        result = client.post("/predict", content=PHOTO).json()
    header, payload = result["square"].pop("mask").split(",")
    assert header == "data:image/png;base64"
    assert base64.b64decode(payload) == Path(expected["square"].pop("mask")).read_bytes()
    assert result == rough(expected)


def test_a_form_gets_a_row_for_each_file_and_a_bad_one_spoils_none(server):
    files = [path.read_bytes() for path in PHOTOS[:3]]
    rows = server.post("/predict", files=form(files[0], PHOTO[:700], *files[1:])).json()
    assert [row["input"] for row in rows] == ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]
    assert rows.pop(1)["error"].startswith("1.jpg: damaged image")
    assert rows == list(map(rough, modelyard.load(RUN).predict(PHOTOS[:3])))
    assert server.post("/predict", files=form(b"text")).status_code == 400


def test_waiting_requests_are_one_batch_and_others_are_answered_meanwhile(server):
    with ThreadPoolExecutor(8) as pool:
        ask = partial(pool.submit, server.post, "/predict")
        with server.held_up() as sizes:
            answers = [ask(content=PHOTO)]
            until(lambda: sizes)
            answers += [ask(content=path.read_bytes()) for path in PHOTOS[1:]]
            until(lambda: server.waiting() == 5)
            assert server.get("/health").json() == {"status": "ok", "queued": 6}
            assert server.post("/predict", content=PHOTO[:700]).status_code == 400
            assert server.post("/predict", files=form(*[PHOTO] * 3)).status_code == 503
            last = ask(files=form(PHOTO, PHOTO))
            until(lambda: server.waiting() == 7)
            full = server.post("/predict", content=PHOTO)
            assert (full.status_code, full.headers["Retry-After"]) == (503, "1")
    assert sizes == [1, 7] and last.result().status_code == 200
    expected = modelyard.load(RUN).predict(PHOTOS)
    assert [each.result().json() for each in answers] == list(map(rough, expected))


def test_an_image_that_fails_in_the_model_fails_alone(server, monkeypatch, caplog):
    def outputs(images, usual=server.predictor._outputs):
        assert images.flatten(1).any(1).all(), "a secret of the server's"
        return usual(images)

    monkeypatch.setattr(server.predictor, "_outputs", outputs)
    with ThreadPoolExecutor() as pool, server.held_up() as sizes:
        pool.submit(server.post, "/predict", content=PHOTO)
        until(lambda: sizes)
        bodies = [PHOTO, blank(40, 40), PHOTO]
        answers = [pool.submit(server.post, "/predict", content=body) for body in bodies]
        until(lambda: server.waiting() == 3)
    assert [each.result().status_code for each in answers] == [200, 500, 200]
    assert "secret" in caplog.text and "secret" not in answers[1].result().text


def test_the_request_of_a_client_that_left_is_dropped(server):
    with ThreadPoolExecutor() as pool, server.held_up() as sizes:
        pool.submit(server.post, "/predict", content=PHOTO)
        until(lambda: sizes)
        with closing(server.connection()) as connection:
            connection.request("POST", "/predict", PHOTO)
            until(server.waiting)
        until(lambda: not server.waiting())
    assert sizes == [1]


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({}, 400, "the file is empty"),
        ({"content": b"GIF89a"}, 400, "not a JPEG"),
        ({"content": blank(2000, 2000)}, 400, "over the limit of 1,000,000 pixels"),
        ({"content": blank(1, 70_000)}, 400, "a side is over the limit"),
        ({"content": bytes(100_001)}, 413, "over the limit of 0.1 MB"),
        ({"content": iter([bytes(60_000)] * 50)}, 413, "over the limit of 0.1 MB"),
        ({"files": form(*[PHOTO] * 9)}, 400, "Too many files"),
        ({"content": PHOTO, "params": {"prompt": "?"}}, 400, "takes no parameter 'prompt'"),
        (
            {"content": b"?", "headers": {"Content-Type": "multipart/form-data; boundary=a"}},
            400,
            "",
        ),
    ],
    ids=["empty", "bad", "bomb", "thin", "declared", "chunked", "files", "option", "form"],
)
def test_a_bad_request_is_refused(server, request_, status, message):
    found = refusal(server.post("/predict", **request_))
    assert found[0] == status and message in found[1]


def test_refused_bodies_are_freed_without_the_garbage_collector(server):
    padding = bytes(90_000)
    damaged, padded = PHOTO[:500] + padding, PHOTO + padding
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            server.post("/predict", content=iter([padding] * 2))
            server.post("/predict", content=damaged)
            server.post("/predict", content=padded)
        kept = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(trace.size > 50_000 for trace in kept) < 5


def test_a_declared_size_is_refused_before_the_body_and_without_a_reset(server):
    with closing(server.connection()) as connection:
        connection.request("POST", "/predict", headers={"Content-Length": str(10**12)})
        assert connection.getresponse().status == 413
    with closing(server.connection()) as connection:
        connection.request("POST", "/predict", bytes(20_000_000), {"Connection": "close"})
        assert connection.getresponse().status == 413


def test_unfinished_uploads_are_bounded_in_bytes_and_in_time():
    with serving(RUN, limits={"body_bytes": 1000, "upload_seconds": 0.5}) as client:
        connections = [client.connection() for _ in range(17)]
        with mock.patch("modelyard.serve.gate.asyncio.timeout_at", lambda _: asyncio.timeout(None)):
            for each in connections:
                each.request("POST", "/predict", bytes(999), {"Content-Length": "1000"})
            (refused,), _, _ = select.select([each.sock for each in connections], [], [], PATIENCE)
            assert b" 503 " in refused.recv(100)
        for each in connections:
            each.close()
        with closing(client.connection()) as connection:
            connection.request("POST", "/predict", b"a", {"Content-Length": "2"})
            assert connection.getresponse().status == 408
        until(lambda: client.queued() == 0)


def test_no_path_or_url_is_read(server, here):
    path = str(shutil.copy(PHOTOS[0], here))
    with unvisited_url() as url:
        for name in (path, f"file://{path}", url):
            for request in (
                {"content": name},
                {"json": {"image": name}},
                {"json": {"bytes": None, "path": name}},
                {"data": {"file": name}},
                {"files": {"file": (None, name)}},
                {"files": {"file": (name, b"")}},
                {"params": {"image": name}},
            ):
                assert server.post("/predict", **request).status_code == 400, request


def test_there_are_no_pages(server):
    for path in ("/", "/docs", "/redoc", "/openapi.json", "/v1/models"):
        assert refusal(server.get(path)) == (
            404,
            "Not Found. This server has GET /health, POST /predict.",
        )


def test_a_key_guards_all_but_health():
    with serving(RUN, key="sesame") as client:
        for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()):
            response = client.post("/predict", content=PHOTO, headers={"Authorization": header})
            assert response.status_code == 401
        assert client.get("/").status_code == 401 and client.get("/health").status_code == 200
        right = {"Authorization": "Bearer sesame"}
        assert client.post("/predict", content=PHOTO, headers=right).status_code == 200


def test_a_predictor_from_another_package_is_served_if_it_takes_an_image(monkeypatch):
    class Widths(Predictor):
        def stream(self, inputs):
            return ({"width": Image.open(each).width} for each in inputs)

    monkeypatch.setattr(life.api, "load", lambda path: Widths())
    with serving(RUN) as client:
        result = client.post("/predict", content=blank(7, 5)).json()
    assert result == {"input": "<body>", "width": 7}
    monkeypatch.setattr(Widths, "stream", lambda self, inputs: map(float, inputs))
    with pytest.raises(modelyard.InputError, match="cannot be served"), serving(RUN):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([STORED / "operator/finished"], "cannot be served: an operator"),
        ([STORED / "anonymize/export"], "cannot be served: its generator"),
        ([RUN, "--prompt", "?"], "does not take --prompt"),
        ([RUN, "--unknown-rate", "0.1"], "--unknown-rate needs a model"),
        ([RUN, "--weights", "ema", "--checkpoint", "9"], "no checkpoint 9"),
        ([RUN, "--api-key", " "], "The API key is empty"),
        (["nowhere"], "does not exist"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(arguments, message, capsys):
    assert _run(["serve", *map(str, arguments), "--port=0"]) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named_before_the_model_is_looked_at(server, capsys):
    assert _run(["serve", "nowhere", f"--port={server.port}"]) == 2
    assert f"error: port {server.port} is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("127.0.0.1", None, False)],
)
def test_an_open_server_beyond_loopback_warns(address, key, warns, caplog):
    with mock.patch.object(life, "listen") as listen, mock.patch.object(life, "Server") as made:
        listen().__enter__().getsockname.return_value = (address, 1)
        flags = ["--api-key", key] if key else []
        assert _run(["serve", "run", "--host", address, *flags]) == 0
    assert ("anyone who can reach" in caplog.text) == warns and made.call_args.args[1] == key


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_after_the_requests_in_flight(number, monkeypatch):
    monkeypatch.setenv("MODELYARD_API_KEY", "sesame")
    # The model's first call is the trial at the start. Its second outlasts uvicorn's 0.1 s tick.
    at = partial(children.before, "modelyard.vision.predictor.TorchOutputs.__call__", 2)
    hooks = [at(partial(time.sleep, 0.4)), at(children.send(number))]
    command = children.Command("serve", RUN, "--port=0", hooks=hooks)
    try:
        until(found := lambda: re.search(r"http://\S+", "".join(command._read("err"))))
        post = partial(httpx.post, f"{found()[0]}/predict", content=PHOTO, trust_env=False)
        assert post().status_code == 401
        assert "label" in post(headers={"Authorization": "Bearer sesame"}, timeout=PATIENCE).json()
        assert "Traceback" not in command.wait().ok().err
    finally:
        command.kill()
