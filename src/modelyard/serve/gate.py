"""What every request passes through: the API key, the limits, and the watch on its client."""

import asyncio
import hashlib
import hmac
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.errors import InputError
from modelyard.serve.limits import MEGA, Limits
from modelyard.serve.responses import HttpError, drop_traceback

_LINGER_SECONDS = 5


@dataclass
class Budget:
    """Something that requests hold a part of until they end. Only the event loop uses it."""

    size: int
    used: int = 0

    def take(self, amount: int, held: ExitStack) -> None:
        if self.used + amount > self.size:
            message = "The server's queue is full. Try again shortly."
            raise HttpError(503, message, code="queue_full", headers={"Retry-After": "1"})
        self.used += amount
        held.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self.used -= amount


class Gate:
    """ASGI middleware. It cancels the handler of a client that has left.

    A handler finds an ExitStack in `request.state.held`, which is closed when its request ends.
    """

    def __init__(self, app: ASGIApp, limits: Limits, places: Budget, key: str | None) -> None:
        self._app, self._limits, self._places = app, limits, places
        self._bytes = Budget(limits.held_bytes)
        self._key = None if key is None else _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held = scope.setdefault("state", {})["held"] = ExitStack()
        body = _Body(receive, self._limits, self._bytes, held)
        try:
            with held:
                self._admit(scope, body, held)
                await _first_of(self._app(scope, body.receive, send), body.disconnected())
        except (HttpError, InputError, ClientDisconnect) as error:
            drop_traceback(error)
            refusal = error if isinstance(error, HttpError) else HttpError(400, str(error))
            await _refuse(refusal, body, send)

    def _admit(self, scope: Scope, body: "_Body", held: ExitStack) -> None:
        headers = Headers(scope=scope)
        if self._key and scope["path"] != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._key)
            if scheme.lower() != "bearer" or not is_right:
                raise HttpError(
                    401,
                    "The API key is missing or wrong. Send the header Authorization: Bearer KEY",
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        if scope["method"] == "POST":
            body.check_size(int(headers.get("content-length", 0)))
            self._places.take(1, held)


def _digest(key: bytes) -> bytes:
    """Keys are compared by their hashes, so that the time does not tell their length either."""
    return hashlib.sha256(key).digest()


class _Body:
    """A request's body, which is held to the limits as it arrives."""

    def __init__(self, receive: Receive, limits: Limits, budget: Budget, held: ExitStack) -> None:
        self._receive, self._limits, self._budget, self._held = receive, limits, budget, held
        self._deadline = asyncio.get_running_loop().time() + limits.upload_seconds
        self._size, self._ended = 0, asyncio.Event()

    def check_size(self, size: int) -> None:
        if size > (most := self._limits.body_bytes):
            message = f"The request's body is over the limit of {most / MEGA:g} MB."
            raise HttpError(413, message, code="body_too_large")

    async def receive(self) -> Message:
        if self._ended.is_set():
            return await self._receive()
        try:
            async with asyncio.timeout_at(self._deadline):
                chunk = await self._next()
        except TimeoutError:
            message = f"The body did not arrive within {self._limits.upload_seconds:g} seconds."
            raise HttpError(408, message, headers={"Connection": "close"}) from None
        self._size += (size := len(chunk.get("body", b"")))
        self.check_size(self._size)
        self._budget.take(size, self._held)
        return chunk

    async def disconnected(self) -> None:
        """After the body, the only message that can come is that the client has left."""
        await self._ended.wait()
        await self._receive()

    async def discard(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_LINGER_SECONDS, self._limits.upload_seconds)):
                while not self._ended.is_set():
                    await self._next()

    async def _next(self) -> Message:
        chunk = await self._receive()
        if not chunk.get("more_body"):
            self._ended.set()
        return chunk


async def _first_of(*work: Any) -> None:
    """Run coroutines until one ends, and cancel the others."""
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def _refuse(error: HttpError, body: _Body, send: Send) -> None:
    """Answer at once, but end later: a client that is cut off as it sends sees only a reset."""
    response = error.response()
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await body.discard()
    await send({"type": "http.response.body"})
