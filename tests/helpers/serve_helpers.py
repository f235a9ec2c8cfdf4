"""A real server in a thread, on a free loopback port, with a model that a test can hold up."""

import http.client
import io
import select
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from PIL import Image

from modelyard.serve.limits import Limits
from modelyard.serve.server import Server, listen

PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def blank(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Served(httpx.Client):
    """A client of the server, which can also look behind it."""

    def __init__(self, server, port):
        url = f"http://127.0.0.1:{port}"
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.url, self.port, self.service = url, port, server.service
        self.predictor = server.service._predictor

    def queued(self):
        return self.get("/health").json()["queued"]

    def waiting(self):
        return len(self.service._batcher._waiting)

    def connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    @contextmanager
    def held_up(self):
        """The model waits until the block ends. Yields the sizes of the batches that it begins."""
        batcher, sizes, go = self.service._batcher, [], threading.Event()

        def run(jobs):
            sizes.append(len(jobs))
            go.wait()
            self.service._run(jobs)

        batcher._run = run
        try:
            yield sizes
        finally:
            go.set()


@contextmanager
def serving(path, key=None, limits=(), **options):
    server = Server(Path(path), key, Limits(**dict(limits)), **options)
    with listen("127.0.0.1", 0) as listener, Served(server, listener.getsockname()[1]) as client:
        thread = threading.Thread(target=server.answer, args=[listener])
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def unvisited_url():
    """The URL of a loopback port, to which nothing may connect meanwhile."""
    with listen("127.0.0.1", 0) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png"
        assert not select.select([listener], [], [], 0)[0]
