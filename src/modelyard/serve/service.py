"""A predictor as a server uses it: inputs are decoded in a pool, while one worker runs batches."""

import asyncio
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from PIL import Image

from modelyard.data.media.images import check_header
from modelyard.data.threads import thread_pool
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.serve.batcher import Batcher, Job
from modelyard.serve.limits import Limits
from modelyard.tasks.image.multitask.predict import RoutinePredictor
from modelyard.vision.predictor import ImagePredictor


class Upload(io.BytesIO):
    """An image's bytes, with the name that messages and results give it. That is never opened."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(data)
        self.name = name


class Service:
    """Serves a predictor that gives one result for each image."""

    parameters: ClassVar[tuple[str, ...]] = ()
    """What a request to /predict may set."""

    def __init__(self, predictor: Predictor, name: str, limits: Limits) -> None:
        self.name, self.limits, self._predictor = name, limits, predictor
        self._batcher = Batcher(self._run, getattr(predictor, "_batch_size", 32))
        self._pool = thread_pool()
        if isinstance(predictor, RoutinePredictor):
            predictor._inline_masks = True

    def check(self) -> None:
        """Try a blank image, since a task from another package may take none."""
        Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
        try:
            (_,) = self._predictor.predict(Upload(file.getvalue(), "a blank image"))
        except Exception as error:
            raise InputError(
                f"{self.name} cannot be served: it gives no single result for an image in an open "
                f"file ({type(error).__name__}: {error})"
            ) from error

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._pool, self._batcher.running():
            yield

    async def submit(self, prepare: Callable[[], Any], held: ExitStack) -> Job:
        """Make an input in the pool, and queue it. A bad one so never waits for the model."""
        item = await asyncio.get_running_loop().run_in_executor(self._pool, prepare)
        return self._batcher.submit(item, held)

    async def predict(
        self, upload: Upload, options: Mapping[str, str], held: ExitStack
    ) -> dict[str, Any]:
        """What `predict --json` prints for this image. Raises SampleError for a bad one."""

        def prepare() -> Any:
            check_header(upload.getvalue(), upload.name, self.limits.pixels)
            return self._prepare(upload, options)

        job = await self.submit(prepare, held)
        if "error" in (result := self._row(await job.result())):
            raise SampleError(result["error"])
        return {"input": upload.name} | {key: result[key] for key in result if key != "input"}

    def _prepare(self, upload: Upload, options: Mapping[str, str]) -> Any:
        if not isinstance(self._predictor, ImagePredictor):
            return upload
        if isinstance(loaded := self._predictor._load(upload), SampleError):
            raise loaded
        return loaded

    def _run(self, jobs: Sequence[Job]) -> None:
        results = self._predictor.stream([job.item for job in jobs])
        for job, result in zip(jobs, results, strict=True):
            job.report(result)

    def _row(self, result: Any) -> Mapping[str, Any]:
        return result
