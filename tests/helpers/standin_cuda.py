"""A stand-in for `cuda:0` on a machine without a GPU.

    python tests/helpers/standin_cuda.py script.py ARGUMENTS
    python tests/helpers/standin_cuda.py -m modelyard train config.yaml
    python tests/helpers/standin_cuda.py -m pytest -m gpu tests/gpu

It cannot be undone, so it needs a process of its own. On a torch that it does not fit, the command
prints the reason, which `misfit()` also returns, and exits with status 77.

Its tensors are plain torch tensors whose device really is cuda:0, but whose storage points at host
memory. Each CUDA kernel is replaced by one that runs the CPU kernel on the same bytes. All above
the kernels (autocast's CUDA lists, autograd, `.numpy()`, `Module.to`, foreach) is torch's own.
It refuses what CUDA refuses, and counts the times that the host would wait for the device. It has
no collectives, cuDNN, compiler, memory limit or timing.
"""

import atexit
import collections
import contextlib
import ctypes
import os
import runpy
import sys
import types
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import varlen

DEVICE, HOST, C, aten = torch.device("cuda", 0), torch.device("cpu"), torch._C, torch.ops.aten
syncs = collections.Counter()  # (kind, "module:line") -> times that the host would have waited
options = types.SimpleNamespace(bf16=True)  # False is a card from before Ampere
_arriving = []  # (target, values) of non-blocking copies to the host, which the next wait completes
_generator, _pid, _libraries = torch.Generator(), os.getpid(), []

_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_WAITS |= {"unique_dim", "unique_consecutive", "repeat_interleave"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNREPEATABLE = {  # from the docstring of torch.use_deterministic_algorithms
    *("_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward"),
    *("upsample_bilinear2d_backward", "upsample_bicubic2d_backward", "upsample_linear1d_backward"),
    *("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"),
    *("reflection_pad2d_backward", "grid_sampler_2d_backward", "upsample_trilinear3d_backward"),
}
_UNTOUCHED = ("set_", "resize_as", "_to_copy", "_unsafe_view", "is_", "sym_", "record_stream")


def _wait(kind):
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("modelyard."):
        frame = frame.f_back
    syncs[kind, f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "?"] += 1
    while _arriving:
        target, values = _arriving.pop()
        target.untyped_storage().copy_(values.untyped_storage())


class _Event:
    """The device is as slow as it can be: it reaches an event only once the host has waited."""

    def record(self, stream=None):
        _arriving.append(marker := (torch.empty(0), torch.empty(0)))
        self._marker = marker

    def query(self):
        return not any(each is self._marker for each in _arriving)

    def synchronize(self):
        if not self.query():
            _wait("event")


class _Stream:
    """Kernels run as they are called, so no stream has to wait for another."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        pass

    wait_event = wait_stream


def _to_copy(tensor, *, non_blocking=False, **named):
    """torch's own would ask the driver for pinned memory."""
    result = torch.empty_like(tensor, **named).copy_(tensor, non_blocking)
    if non_blocking and tensor.is_cuda and result.is_cpu:
        _arriving.append((result, result.clone()))
        result.untyped_storage().fill_(255)
    return result


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value)


def _to_device(tensor):
    host = tensor.untyped_storage()
    storage = C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host  # which owns the bytes
    shape = {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}
    shape["storage_offset"] = tensor.storage_offset()
    return C._construct_CUDA_Tensor_From_Storage_And_Metadata(shape, storage)


def _to_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return HOST
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    place = value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(*place)


def _check(op, name, args, kwargs, tensors):
    if os.getpid() != _pid:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    strays = [each for each in tensors if not each.is_cuda]
    if name == "copy_":
        if strays and not (args[2:] and args[2]):
            _wait("to host" if args[1].is_cuda else "blocking copy to device")
    elif name in _INDEXING and args[0].is_cuda:
        indices = [each for each in args[1] if each is not None]
        if any(each.dtype == torch.bool or not each.is_cuda for each in indices):
            _wait("mask or host index")
        strays = [each for each in strays if each.ndim and all(each is not i for i in indices)]
    elif not (strays and strays[0] is args[0] and name.endswith("_")):
        strays = [each for each in strays if each.ndim]  # a 0-d tensor counts as a number
    if strays and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, cuda:0 and cpu ({op})")
    if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")
    if name.startswith("_fused_adam"):
        for group in zip(*args[:4], strict=True):
            if (
                len(
                    {
                        (t.dtype, *(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1))
                        for t in group
                    }
                )
                > 1
            ):
                raise RuntimeError(
                    "params, grads and state must have same dtype, device, and layout"
                )
    if name in ("native_layer_norm", "native_group_norm") and len({t.dtype for t in tensors}) > 1:
        raise RuntimeError(f"{name}: CUDA, unlike the CPU, takes one dtype")
    if name in _WAITS:
        _wait(name)


def _kernel(op, name, *args, **kwargs):
    leaves = []
    _map(leaves.append, (args, [*kwargs.values()]))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    _check(op, name, args, kwargs, tensors)
    hosts = {id(each): _to_host(each) for each in tensors}
    ours, values = _map(
        lambda v: hosts[id(v)] if id(v) in hosts else _to_host(v), (args, [*kwargs.values()])
    )
    named = dict(zip(kwargs, values, strict=True))
    if name in ("_softmax", "_log_softmax") and ours[2]:  # half_to_float is CUDA's alone
        ours = ours[0].float(), ours[1], False
    if name == "histc" and not ours[0].is_floating_point():  # and so are integer histograms
        return _to_device(op(ours[0].float(), *ours[1:], **named).to(ours[0].dtype))
    if name.endswith("softmax_backward_data") and ours[0].dtype != ours[3]:
        return _to_device(op(*ours[:3], ours[0].dtype).to(ours[3]))
    if random := torch.Tag.nondeterministic_seeded in op.tags:
        state = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
    with C._DisableAutocast(), torch.no_grad():
        result = op(*ours, **named)
    if random:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)
    given = {id(hosts[id(each)]): each for each in tensors}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (tensor := given.get(id(value))) is None:
            return _to_device(value)
        if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):  # resized
            tensor.data = _to_device(value)
        return tensor

    return _map(back, result)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **named):
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    with C._DisableAutocast():
        return aten._scaled_dot_product_attention_math(*arguments, **named)[0]


def _varlen(query, key, value, edges, key_edges, longest, key_longest, *, scale, window_size):
    assert query.dtype == key.dtype == value.dtype != torch.float32 and query.shape[2] % 8 == 0
    assert edges.is_cuda and edges.dtype == torch.int32 and window_size == (-1, 0)
    lengths = _to_host(edges).diff().tolist()
    assert longest == max(lengths)
    parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
    outputs = [_attention(*each, is_causal=True, scale=scale) for each in parts]
    return torch.cat(outputs, 1).transpose(0, 1)


def _rms_norm(x, shape, weight, eps):
    """The fused kernel's backward pass has no twin on a CPU."""
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _claim_a_context():
    """Autograd asks the driver for one, through a virtual method: AcceleratorHooksInterface.h."""
    get = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get.restype = ctypes.c_void_p
    pointer = ctypes.c_void_p.from_address(get())
    original = pointer.value
    table = (ctypes.c_void_p * 80)(*(ctypes.c_void_p * 80).from_address(pointer.value - 16))
    yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[2 + 4] = ctypes.cast(yes, ctypes.c_void_p)  # hasPrimaryContext
    pointer.value = ctypes.addressof(table) + 16
    _libraries.extend([table, yes])
    atexit.register(setattr, pointer, "value", original)


def misfit():
    """Why the stand-in cannot run on this torch, or None. It relies on torch's internals."""
    if sys.platform == "linux" and torch.version.cuda and torch.__version__.startswith("2.14."):
        return None
    found = f"{torch.__version__} on {sys.platform}"
    return f"the CUDA stand-in needs the Linux CUDA build of torch 2.14, and this is {found}"


def installed():
    return bool(_libraries)


def install():
    """Call this once, before anything asks torch about CUDA."""
    if reason := misfit():
        raise RuntimeError(reason)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays out of it
    C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    has = C._dispatch_has_kernel_for_dispatch_key
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full in C._dispatch_get_all_op_names():
            space, _, rest = full.partition("::")
            name, _, overload = rest.partition(".")
            if (
                space != "aten"
                or name.startswith(_UNTOUCHED)
                or not any(has(full, k) for k in keys)
            ):
                continue
            op = getattr(getattr(aten, name), overload or "default")
            moves = torch.Tag.inplace_view in op.tags and name != "resize_"
            if not (op.is_view or moves or name.endswith("_like") or name.startswith("new_")):
                library.impl(op, partial(_kernel, op, name), "CUDA")
        library.impl("_to_copy", _to_copy, "CUDA")
        for key in ("CUDA", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", _attention, key)
            library.impl("rms_norm", _rms_norm, key)
    varlen.varlen_attn = _varlen
    torch.backends.cudnn.enabled = False
    C._set_cudnn_enabled = lambda on: None
    torch.Tensor.pin_memory = lambda self: torch.empty_strided(
        self.shape, self.stride(), dtype=self.dtype
    ).copy_(self)
    card = types.SimpleNamespace(name="Stand-in", major=9, minor=0, total_memory=2**33)
    vars(card).update(L2_cache_size=2**25, memory_clock_rate=2_000_000, memory_bus_width=5120)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "_exchange_device": 0}
    answers |= {"get_device_properties": card, "get_device_name": card.name, "is_initialized": True}
    answers |= {"is_current_stream_capturing": False, "mem_get_info": (2**33, 2**33)}
    answers |= dict.fromkeys(["max_memory_allocated", "memory_allocated", "memory_reserved"], 0)
    answers |= dict.fromkeys(["_lazy_init", "set_device", "empty_cache"])
    answers |= dict.fromkeys(["reset_peak_memory_stats", "_maybe_exchange_device"])
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda._initialized, torch.cuda.Event = True, _Event
    torch.cuda.synchronize = lambda device=None: _wait("synchronize")
    torch.cuda.is_bf16_supported = lambda including_emulation=True: options.bf16
    torch.cuda.get_device_capability = lambda device=None: (9, 0) if options.bf16 else (7, 5)
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = _generator.manual_seed
    torch.cuda.get_rng_state = lambda device=None: _generator.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: _generator.set_state(state)
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None


def main(arguments):
    """Run a script, or a module after `-m`, as `python` would."""
    if arguments in ([], ["-m"]):
        sys.exit(__doc__)
    if reason := misfit():
        print(f"Skipped: {reason}.", file=sys.stderr)
        sys.exit(77)
    install()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    import standin_cuda  # so that the program, if it imports this file, finds the same counters

    standin_cuda.main(sys.argv[1:])
