"""Puts a task's model on its devices, copied by DDP or sharded by FSDP2, and runs it there."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from modelyard.config.patterns import select
from modelyard.console import log
from modelyard.data.loader import seed_host
from modelyard.data.stream import Batch
from modelyard.engine.config import RuntimeConfig
from modelyard.engine.device.hardware import DTYPES, Hardware
from modelyard.engine.distributed import layers
from modelyard.engine.distributed.world import World
from modelyard.engine.task import Splitter, Task
from modelyard.errors import InputError
from modelyard.kernels import im2col, narrow, winograd

T = TypeVar("T")


class _Root(nn.Module):
    """DDP and FSDP act around a forward call, so a task's functions run inside this one."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class DistributedModel:
    """A task's model under DDP or FSDP. `build` makes it on the host, with its starting weights."""

    def __init__(
        self,
        task: Task,
        build: Callable[[], nn.Module],
        runtime: RuntimeConfig,
        hardware: Hardware,
        world: World,
    ) -> None:
        self.config, self.hardware, self.world = runtime.parallel, hardware, world
        self._host_keys = task.host_keys
        self.compile = runtime.compile is True
        self.sharded = self.config.type != "ddp" and world.size > 1
        if self.config.type != "ddp" and world.size == 1:
            log.warning(f"one process has nothing to shard; {self.config.type} is not used")

        from_meta = self.sharded and self.config.meta_init
        whole = None
        if from_meta:
            whole = build() if world.is_main else None
            world.gather(None, patient=True)  # a download can outlast NCCL's timeout
            with torch.device("meta"):
                self.model = task.model = task.build(load=False)
        else:
            self.model = task.model = world.in_turn(build)
        self.root: Any = _Root(self.model)
        self._copies: dict[str, DistributedDataParallel] = {}

        splitter = self._splitter(task)
        if splitter and world.sequence_size > 1:
            mesh = self._mesh(data=world.data_size, sequence=world.sequence_size)
            splitter.split_sequences(mesh.get_group("sequence"))
        if hardware.winograd:
            winograd.speed_up(self.model)
        if hardware.im2col:
            im2col.speed_up(self.model)
        if hardware.device.type == "cpu" and hardware.precision != "fp32":
            narrow.guard(self.model)
        if self.config.sync_batchnorm and world.size > 1:
            for norm in layers.batch_norms(self.model):
                layers.synchronise(norm)
        units = self._modules(self.config.units, "units") or task.shard_units()
        for name in self._recomputed(units):
            layers.recompute(module := self.model.get_submodule(name))
            if self.config.offload_activations:
                layers.offload(module, hardware.device)
        if self.sharded:
            self._shard(units, list(map(self.model.get_submodule, task.unsharded())), splitter)
        else:
            self.model.to(hardware.device)
            for parameter in self.model.parameters():
                if parameter.ndim == 4 and hardware.device.type != "mps":
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if from_meta:
            self._materialise(whole)

    def _splitter(self, task: Task) -> Splitter | None:
        keys = [key for key in ("expert_size", "sequence_size") if getattr(self.config, key) > 1]
        if not keys:
            return None
        if not (splitter := task._splitter()):
            raise InputError(
                f"runtime.parallel.{keys[0]} is for the task vlm, not {task.config.task.type}. "
                "Leave it out."
            )
        splitter.check_split(self.config)
        return splitter

    def _mesh(self, **sizes: int) -> DeviceMesh:
        """The ranks along the last axis are neighbours."""
        kind = self.hardware.device.type
        return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def _modules(self, patterns: Iterable[str], key: str) -> list[str]:
        names = [name for name, _ in self.model.named_modules()]
        found = (select(names, pattern, f"runtime.parallel.{key}") for pattern in patterns)
        return list(dict.fromkeys(name for group in found for name in group))

    def _recomputed(self, units: list[str]) -> list[str]:
        wanted = self.config.recompute or self.config.offload_activations
        if wanted is True and not units:
            raise InputError("runtime.parallel.recompute: the model has no blocks; give patterns")
        if isinstance(wanted, bool):
            return units if wanted else []
        return self._modules(wanted, "recompute")

    def _shard(self, units: list[str], whole: list[nn.Module], splitter: Splitter | None) -> None:
        config, world, device = self.config, self.world, self.hardware.device
        size, copies = world.size, {}
        if config.type == "hybrid":
            size = config.shard_size or world.local_size
            if world.size % size:
                raise InputError(f"runtime.parallel.shard_size must divide {world.size} ranks")
            copies = {"copy": world.size // size}
        mesh = self._mesh(**copies, shard=size)
        offload = fsdp.OffloadPolicy()
        if config.cpu_offload:
            offload = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
        policy = partial(
            fsdp.MixedPrecisionPolicy,
            reduce_dtype=DTYPES[config.reduce_dtype],
            cast_forward_inputs=False,
        )
        spared = nn.ModuleList(whole)
        if not config.meta_init:
            spared.to(device)
        shard = partial(
            fsdp.fully_shard,
            mesh=mesh,
            offload_policy=offload,
            ignored_params=set(spared.parameters()),
        )
        dtype = DTYPES[config.param_dtype or "fp32"]
        if splitter and config.expert_size > 1:
            shard_experts = partial(shard, mp_policy=policy(param_dtype=dtype))
            self._shard_experts(splitter, shard_experts, copies, size)
        chosen = {self.model.get_submodule(name) for name in units}
        # BatchNorm's weights must have the type of its running statistics.
        exempt = set() if dtype == torch.float32 else set(layers.batch_norms(self.model))
        inside = set(spared.modules())
        for module in reversed(list(self.model.modules())):  # children before parents
            if module in inside or isinstance(module, fsdp.FSDPModule):
                continue
            if module in exempt:
                shard(module, mp_policy=policy())
            elif module in chosen:
                shard(module, mp_policy=policy(param_dtype=dtype))
        shard(self.root, mp_policy=policy(param_dtype=dtype))

    def _shard_experts(
        self, splitter: Splitter, shard: Callable[..., Any], copies: dict[str, int], ranks: int
    ) -> None:
        """Neighbours divide the experts. Ranks that get the same ones shard those with FSDP."""
        key, size = "runtime.parallel.expert_size", self.config.expert_size
        if ranks % size:
            raise InputError(f"{key}: {size} must divide the {ranks} ranks that share a copy")
        mesh = self._mesh(**copies, shard=ranks // size, expert=size, tensor=1)
        for module in splitter.split_experts(mesh):
            # By their rows, so that there may be more ranks than experts.
            if odd := {
                each.shape[1] for each in module.parameters() if each.shape[1] % (ranks // size)
            }:
                raise InputError(
                    f"{key}: the {ranks // size} ranks that hold an expert cannot divide its "
                    f"{min(odd)} rows. Change it, or the number of ranks."
                )
            shard(module, mesh=mesh[(*copies, "shard")], shard_placement_fn=lambda _: Shard(1))

    def _materialise(self, whole: nn.Module | None) -> None:
        device = self.hardware.device
        self.model.to_empty(device="cpu" if self.config.cpu_offload else device)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        values = _all_tensors(whole) if whole else {}
        for name, target in _all_tensors(self.model).items():
            self._fill(target, values.get(name))

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        targets = self.model.state_dict()
        for name, value in tensors.items():
            self._fill(targets[name], value)

    @torch.no_grad()
    def _fill(self, target: Tensor, value: Tensor | None) -> None:
        """Give every rank its part of rank 0's value."""
        whole = torch.empty(target.shape, dtype=target.dtype, device=self.hardware.device)
        if value is not None:
            whole.copy_(value)
        if isinstance(target, DTensor):
            part = distribute_tensor(whole, target.device_mesh, target.placements)
            target.to_local().copy_(part.to_local())
            return
        if self.world.size > 1:
            dist.broadcast(whole, 0)
        target.copy_(whole)

    def share_buffers(self) -> None:
        """Each rank has its own BatchNorm statistics. Rank 0's are saved, so they are scored."""
        if self.world.size > 1:
            for buffer in self.model.buffers():
                self._fill(buffer, buffer)

    def seed(self, seed: int) -> None:
        seed_host(seed)
        if (kind := self.hardware.device.type) != "cpu":
            torch.get_device_module(kind).manual_seed(seed)

    def to_device(self, batch: Batch) -> Batch:
        device = self.hardware.device
        return {
            key: value.to(device, non_blocking=device.type == "cuda")
            if isinstance(value, Tensor) and key not in self._host_keys
            else value
            for key, value in batch.items()
        }

    def infer(self, function: Callable[[Batch], T], batch: Batch) -> T:
        """Run without gradients. All ranks must do so equally often, then call `release`."""
        with torch.no_grad(), self.hardware.autocast():
            return self.root(partial(function, self.to_device(batch)))

    def release(self) -> None:
        """Drop the whole parameters that FSDP keeps for a backward pass that is not coming."""
        for module in self.root.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()

    def for_update(
        self, optimizer: str, parameters: Iterable[nn.Parameter], last: bool
    ) -> tuple[Callable[..., Any], AbstractContextManager[Any]]:
        """The module to call for one micro-batch, and the context for both its passes."""
        reduce = last or self.config.reduce_every == "micro_batch"
        if self.sharded:
            self.root.set_requires_gradient_sync(reduce)
        if self.sharded or self.world.size == 1:
            return self.root, nullcontext()
        if optimizer not in self._copies:
            self._copies[optimizer] = self._copy(parameters)
        copy = self._copies[optimizer]
        return copy, nullcontext() if reduce else copy.no_sync()

    def _copy(self, parameters: Iterable[nn.Parameter]) -> DistributedDataParallel:
        # Looking for unused parameters lets a plan leave some out. It also stops DDP from
        # reordering its buckets after the first step, which would make a resume round differently.
        # The spare one is never used, or DDP would warn that it looks in vain.
        spare = nn.Parameter(torch.zeros(1, device=self.hardware.device))
        held = nn.ParameterList([*parameters, spare])
        # DDP never reduces a parameter that is frozen as it starts, though a plan may thaw it.
        frozen = nn.ParameterList(p for p in held if not p.requires_grad).requires_grad_(True)
        copy = DistributedDataParallel(
            _Root(held), find_unused_parameters=True, gradient_as_bucket_view=True
        )
        frozen.requires_grad_(False)
        hooks = {"bf16": default_hooks.bf16_compress_hook, "fp16": default_hooks.fp16_compress_hook}
        if hook := hooks.get(self.config.reduce_dtype):
            copy.register_comm_hook(None, hook)
        return copy


def _all_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Unlike the state dict, this has the buffers that are not saved."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
