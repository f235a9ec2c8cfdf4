"""The one thread that runs the model, each time on the requests that are waiting."""

import asyncio
import itertools
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from modelyard.console import log
from modelyard.errors import InputError
from modelyard.serve.responses import HttpError, server_fault


class Job:
    """One input on its way through the model. The worker reports, and the event loop reads."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.wanted = True
        """False once it has its result, or its request has ended."""
        self._loop = asyncio.get_running_loop()
        self._reports = asyncio.Queue[tuple[Any, bool]]()

    def report(self, value: Any, final: bool = True) -> None:
        """From the worker: the result, a part of it, or an HttpError."""
        if self.wanted:
            if final:
                self.wanted = False
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                self._loop.call_soon_threadsafe(self._reports.put_nowait, (value, final))

    async def reports(self) -> AsyncIterator[Any]:
        final = False
        while not final:
            value, final = await self._reports.get()
            if isinstance(value, HttpError):
                raise value
            yield value

    async def result(self) -> Any:
        return [value async for value in self.reports()][-1]


class Batcher:
    """Never waits for a batch to fill: what arrives during one batch makes the next."""

    def __init__(self, run: Callable[[Sequence[Job]], None], size: int) -> None:
        """`run` must give each job its final report, unless it is no longer wanted."""
        self._run, self._size = run, size
        self._waiting: dict[Job, None] = {}
        self._changed, self._stopping = threading.Condition(), False

    def submit(self, item: Any, held: ExitStack) -> Job:
        """The job is withdrawn when `held` closes."""
        held.callback(self._withdraw, job := Job(item))
        with self._changed:
            self._waiting[job] = None
            self._changed.notify()
        return job

    def _withdraw(self, job: Job) -> None:
        with self._changed:
            job.wanted = False
            self._waiting.pop(job, None)

    @contextmanager
    def running(self) -> Iterator[None]:
        worker = threading.Thread(target=self._work, name="model")
        worker.start()
        try:
            yield
        finally:
            with self._changed:
                self._stopping = True
                self._changed.notify()
            worker.join()

    def _work(self) -> None:
        while not self._stopping:
            self._attempt(self._next_batch())

    def _next_batch(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping)
            batch = list(itertools.islice(self._waiting, self._size))
            for job in batch:
                del self._waiting[job]
        return batch

    def _attempt(self, batch: Sequence[Job]) -> None:
        """If a batch fails, its jobs run again alone, so that only the one at fault fails."""
        if not (batch := [job for job in batch if job.wanted]):
            return
        try:
            return self._run(batch)
        except InputError as error:
            failure = HttpError(400, str(error))
        except Exception:
            log.warning(f"the model failed on a batch of {len(batch)}:\n{traceback.format_exc()}")
            failure = server_fault()
        if len(batch) == 1:
            return batch[0].report(failure)
        for job in batch:
            self._attempt([job])
