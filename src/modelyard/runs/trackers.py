"""Copies of the metrics in TensorBoard, MLflow and Weights & Biases."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from modelyard.console import log
from modelyard.errors import import_extra
from modelyard.runs.config import TrackingConfig
from modelyard.runs.folder import RunFolder
from modelyard.runs.view import flat_config

_PICTURE_SIDE = 256


class _TensorBoard:
    def __init__(self, run: RunFolder, config: TrackingConfig, step: int) -> None:
        import_extra("tensorboard", "tensorboard", "TensorBoard")
        from torch.utils.tensorboard import SummaryWriter

        # What an earlier launch wrote after the checkpoint is hidden from readers.
        self.writer = SummaryWriter(run.path / "tensorboard", purge_step=step and step + 1)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def draw(self, step: int, name: str, weight: Tensor) -> None:
        rows = weight.detach().flatten(1)[:_PICTURE_SIDE, :_PICTURE_SIDE].float().cpu()
        grey = 0.5 + rows / (2 * rows.abs().max()).clamp_min(torch.finfo().tiny)
        self.writer.add_image(f"weights/{name}", grey, step, dataformats="HW")

    def close(self, finished: bool) -> None:
        self.writer.close()


class _MLflow:
    def __init__(self, run: RunFolder, config: TrackingConfig, step: int) -> None:
        mlflow = import_extra("mlflow", "mlflow", "MLflow")
        self.client, self.entities = mlflow.MlflowClient(), mlflow.entities
        self.id = run.info().get("mlflow_run")
        if not self.id:
            experiment = mlflow.set_experiment(config.project).experiment_id
            self.id = self.client.create_run(experiment, run_name=run.path.name).info.run_id
            run.update(mlflow_run=self.id)
            settings = [self.entities.Param(k, str(v)[:500]) for k, v in flat_config(run).items()]
            self.client.log_batch(self.id, params=settings)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.client.log_metric(self.id, name, value, step=step, synchronous=False)

    def close(self, finished: bool) -> None:
        self.client._tracking_client.store.flush_async_logging()
        self.client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


class _WandB:
    def __init__(self, run: RunFolder, config: TrackingConfig, step: int) -> None:
        wandb = import_extra("wandb", "wandb", "Weights & Biases")
        self.run = wandb.init(
            project=config.project,
            name=run.path.name,
            id=run.info().get("wandb_run"),
            resume="allow",
            dir=run.path,
            config=flat_config(run),
            settings=wandb.Settings(console="off", quiet=True),
        )
        run.update(wandb_run=self.run.id)
        # Its own step may never go back, which ours does on a resume.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self.run.finish(0 if finished else 1)


_KINDS = {"tensorboard": _TensorBoard, "mlflow": _MLflow, "wandb": _WandB}


class Trackers:
    """One that fails is dropped with a warning: metrics.jsonl has everything."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}

    def start(self, run: RunFolder, config: TrackingConfig, step: int) -> None:
        for name in dict.fromkeys(config.to):
            with self._guarded(name):
                self._open[name] = _KINDS[name](run, config, step)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            log.warning(f"going on without the tracker {name}: {error}")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {k: v for k, v in values.items() if not isinstance(v, str) and math.isfinite(v)}
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.log(step, numbers)

    def draw(self, step: int, name: str, weight: Tensor) -> None:
        if tracker := self._open.get("tensorboard"):
            with self._guarded("tensorboard"):
                tracker.draw(step, name, weight)

    def close(self, finished: bool) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._guarded(name):
                tracker.close(finished)
