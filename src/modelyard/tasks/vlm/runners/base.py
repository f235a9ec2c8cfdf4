"""What the task asks of a model, whichever way it is run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from modelyard.engine.config import ParallelConfig
from modelyard.errors import InputError
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.data.media_loader import MediaLoader
from modelyard.tasks.vlm.runners import experts
from modelyard.tasks.vlm.runners.generation import Generation
from modelyard.tasks.vlm.text.media_processor import Inputs
from modelyard.tasks.vlm.text.tokens import Example

Media = Mapping[str, Inputs]
Chain = Sequence[Example]
"""Examples that each attend to those before them. There is one, unless packing joins several."""

NOTHING = Example(np.zeros(1, np.int32), np.zeros(1, bool))
"""A dummy example for a rank that has no work."""


class Runner(ABC):
    """Runs a model to get losses, final hidden states or generated answers."""

    def __init__(
        self,
        model: Any,
        task: VlmConfig,
        media_loader: MediaLoader,
        sharded: bool,
        *,
        kernel: str,
        device: torch.device,
        own_units: bool = False,
        cached: bool = True,
    ) -> None:
        """`own_units` says that the user chose the units to shard. Without `cached`, no features
        are stored."""
        self.model, self.task, self.media_loader, self.sharded = model, task, media_loader, sharded
        self._kernel, self._own_units, self._cached = kernel, own_units, cached
        self._sequence_group: dist.ProcessGroup | None = None
        self._set_up(device)

    @abstractmethod
    def _set_up(self, device: torch.device) -> None:
        """Adapt the model, which is not yet on the device."""

    @property
    def device(self) -> torch.device:
        if self.sharded and torch.cuda.is_initialized():  # parameters may wait on the host
            return torch.device("cuda", torch.cuda.current_device())
        return self.model.device

    def largest(self, number: int) -> int:
        """The maximum over all ranks if the model is sharded, since they must run it in step."""
        if not self.sharded:
            return number
        shared = torch.tensor(number, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    @abstractmethod
    def unsharded(self) -> list[str]:
        """Frozen modules that cannot be sharded, since ranks run them unequally often."""

    def check_split(self, parallel: ParallelConfig) -> None:
        """This and the next two methods make a runner the engine's `Splitter`."""
        if parallel.expert_size > 1:
            experts.check(self.model, parallel.expert_size)
        if parallel.sequence_size > 1:
            self._check_sequence_size(parallel.sequence_size)

    def split_experts(self, mesh: DeviceMesh) -> list[nn.Module]:
        return experts.split(self.model, mesh)

    def split_sequences(self, group: dist.ProcessGroup) -> None:
        self._sequence_group = group

    def _check_sequence_size(self, size: int) -> None:
        raise InputError(
            "runtime.parallel.sequence_size needs the fast path, which this "
            f"{self.model.config.model_type} model does not take"
            f"{'' if self.task.fast_path else ' with task.fast_path=false'}. Leave it out."
        )

    def weights_changed(self) -> None:  # noqa: B027
        """Called when a checkpoint may have replaced the frozen weights."""

    @abstractmethod
    def token_losses(self, chains: Sequence[Chain], media: Media) -> tuple[Tensor, Tensor | None]:
        """The fp32 cross entropy of each labelled token, in order, and the router's loss."""

    @abstractmethod
    def last_states(self, examples: Sequence[Example], media: Media) -> Tensor:
        """The final hidden state of each example's last token."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[Example], media: Media, answers: Sequence[Generation]
    ) -> None:
        """Give each prompt's answer its tokens, until all are finished."""
