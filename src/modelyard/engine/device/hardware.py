"""What `auto` means on this machine. It is looked up and never timed, so that runs repeat."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from modelyard import console
from modelyard.data.threads import cores as usable_cores
from modelyard.engine.config import Precision, RuntimeConfig, TaskConfig
from modelyard.errors import InputError, counted

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """The device of a rank, and how it computes."""

    device: torch.device
    precision: Precision
    workers: int
    threads: int
    winograd: bool = False
    im2col: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # Inside a caller's autocast, torch would keep its casts of old weights.
        torch.clear_autocast_cache()
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def summary(self, ranks: int) -> str:
        device = f"{ranks} x {self.device.type.upper()}" if ranks > 1 else self.device.type.upper()
        return f"{device}, {self.precision}, {counted(self.threads, 'thread')}"

    def describe(self) -> dict[str, Any]:
        """All that can change how a result is rounded."""
        convolution = "winograd" if self.winograd else "im2col" if self.im2col else None
        return {
            "device": self.device.type,
            "name": name_of(self.device),
            "precision": self.precision,
            "threads": self.threads,
        } | ({"convolution": convolution} if convolution else {})


@cache
def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_info("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def numerics(device: torch.device) -> str:
    """For cache keys: all that decides how a result on this device is rounded right now."""
    kind, backends = device.type, torch.backends
    parts = [
        *(kind, name_of(device), _instruction_cap(), torch.get_num_threads(), torch.__version__),
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.are_deterministic_algorithms_enabled(),
    ]
    if kind == "cuda":  # TensorFloat-32
        parts += [backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision]  # type: ignore[attr-defined]
    return " ".join(map(str, parts))


def choose_device(wanted: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    wanted, _, first = wanted.partition(":")
    if wanted == "auto":
        wanted = next(kind for kind, found in present.items() if found)
    if not present.get(wanted):
        usable = ", ".join(["auto", *(kind for kind, found in present.items() if found)])
        raise InputError(f"torch cannot find the device {wanted} here. Use one of: {usable}.")
    if wanted != "cuda":
        return torch.device(wanted)
    index = int(first or 0) + int(
        os.environ.get("LOCAL_RANK", 0 if first else torch.cuda.current_device())
    )
    if index >= (count := torch.cuda.device_count()):
        if first:
            raise InputError(f"there is no cuda:{index}. The last GPU here is cuda:{count - 1}.")
        raise InputError(f"there are more processes than GPUs ({count})")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose(
    runtime: RuntimeConfig, device: torch.device, local_ranks: int, task: TaskConfig | None = None
) -> Hardware:
    cores = max(1, usable_cores() // local_ranks)
    precision = runtime.precision
    if precision == "auto":
        preferred = task.precision_on(device.type) if task else None
        precision = runtime.parallel.param_dtype or preferred or _fastest_precision(device)
    workers, threads = runtime.workers, runtime.threads
    if workers == "auto":
        # On a CPU, a worker takes a core from the step itself, which only pays with many.
        workers = min(4, cores // 8) if device.type == "cpu" else min(16, cores - 1)
    if threads == "auto":
        # torchrun sets one thread for every rank, so torch's own count only holds without it.
        threads = cores if local_ranks > 1 else min(cores, torch.get_num_threads())
        if device.type != "cpu" and not runtime.parallel.cpu_offload:
            # Each small copy on the host waits for all threads, and workers hold most of the cores.
            threads = min(threads, 4)
    return Hardware(device, precision, workers, threads)


def takes_winograd(runtime: RuntimeConfig, hardware: Hardware) -> bool:
    possible = (hardware.device.type, hardware.precision) == ("cpu", "fp32")
    if runtime.convolution == "auto":
        narrow = torch.backends.cpu.get_cpu_capability() == "AVX2" or _instruction_cap() == "AVX2"
        return possible and narrow and runtime.compile is not True
    if runtime.convolution == "winograd" and not possible:
        raise InputError(
            f"runtime.convolution winograd is for fp32 on a CPU, and this run takes "
            f"{hardware.precision} on {hardware.device.type}. Use auto."
        )
    return runtime.convolution == "winograd"


def takes_im2col(runtime: RuntimeConfig, hardware: Hardware) -> bool:
    wanted = runtime.convolution == "auto" and runtime.compile is not True
    return wanted and has_amx() and (hardware.device.type, hardware.precision) == ("cpu", "bf16")


def has_amx() -> bool:
    allowed = any(mark in _instruction_cap() for mark in ("ALL", "DEFAULT", "AMX"))
    return allowed and "amx_bf16" in _cpu_info("flags").split()


def _instruction_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()


def _fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu":
        # Without the instructions, or with oneDNN capped below them, bf16 is far slower than fp32.
        cap = _instruction_cap()
        allowed = any(mark in cap for mark in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
        if allowed and {"avx512_bf16", "amx_bf16"} & set(_cpu_info("flags").split()):
            return "bf16"
    return "fp32"


def _cpu_info(key: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""


@cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, which costs page faults at every step."""
    if _is_glibc():
        m_trim_threshold, m_mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)


def tune_allocator(device: torch.device) -> None:
    if device.type == "cpu" and console.owns_process:  # glibc cannot undo it
        _keep_freed_memory()


def return_freed_memory() -> None:
    """Give the heap's holes back to the system. Using them again costs page faults."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def tuned(hardware: Hardware, deterministic: bool, tf32: bool = False) -> Iterator[None]:
    """Set torch's global switches for the length of a run."""
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    products = torch.backends.cuda.matmul.fp32_precision
    tf32 &= products != "tf32"
    if tf32:
        # Setting `fp32_precision` alone makes torch's older getters raise, and inductor calls them.
        torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_num_threads(hardware.threads)
    # Timing cuDNN's kernels gains a few percent at most, and delays each new shape by seconds.
    torch.backends.cudnn.benchmark = False
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    tune_allocator(hardware.device)
    casting = torch.is_autocast_enabled(hardware.device.type)  # the caller may have it on
    torch.set_autocast_enabled(hardware.device.type, False)
    try:
        with without_cudnn_attention():
            yield
    finally:
        torch.set_autocast_enabled(hardware.device.type, casting)
        torch.set_num_threads(threads)
        if tf32:
            torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cuda.matmul.fp32_precision = products
        torch.backends.cudnn.benchmark = benchmark
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention, which torch prefers on Hopper, builds a kernel for every new length."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@contextmanager
def without_tf32(deterministic: bool = False) -> Iterator[None]:
    """Make fp32 mean fp32 on CUDA, whose convolutions take TensorFloat-32 by default."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32"
    deterministic |= cudnn.deterministic
    with cudnn.flags(cudnn.enabled, cudnn.benchmark, deterministic=deterministic, allow_tf32=False):
        if allowed:
            matmul.allow_tf32 = False
        try:
            yield
        finally:
            if allowed:
                matmul.allow_tf32 = True
