"""Priors and embeddings on disk: diffusers' folders, and pOps' .pth files. No pickle runs code."""

import json
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from modelyard import hub
from modelyard.errors import InputError, SampleError, listing
from modelyard.runs.files import replacing, require_version, write_json
from modelyard.tasks.operator.model.prior import STATISTICS, Prior, PriorShape, merged

LEARNED = "learned_prior.pth"
EMBEDDINGS = (".safetensors", ".pth")
_FORMAT, _KEY = 1, "modelyard"
# The settings of diffusers' class that change its layers, and the values that Prior implements.
_FIXED = {
    "additional_embeddings": 4,
    "dropout": 0.0,
    "time_embed_act_fn": "silu",
    "encoder_hid_proj_type": "linear",
    "added_emb_type": "prd",
    "norm_in_type": None,
    "embedding_proj_norm_type": None,
}


def shape_of(part: hub.ModelFiles) -> PriorShape:
    settings = part.settings()
    if settings.get("_class_name") != "PriorTransformer":
        raise InputError(f"{part.folder} holds no PriorTransformer, such as Kandinsky 2.2's prior")
    if other := [key for key, value in _FIXED.items() if settings.get(key, value) != value]:
        raise InputError(f"{part.folder} is not built like Kandinsky's: see its {', '.join(other)}")
    heads = settings.get("num_attention_heads", 32)
    return PriorShape(
        layers=settings.get("num_layers", 20),
        width=heads * settings.get("attention_head_dim", 64),
        heads=heads,
        embedding=settings.get("embedding_dim", 768),
        positions=settings.get("num_embeddings", 77),
    )


def read_base(part: hub.ModelFiles) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in part.weights():
        tensors |= _read_tensors(path)
    _require_fit(tensors, shape_of(part), part.folder)
    return tensors


def read_learned(path: Path, base: Mapping[str, Tensor], shape: PriorShape) -> dict[str, Tensor]:
    """The tensors of a learned_prior.pth, completed with the statistics of its base."""
    tensors = {name: base[name] for name in STATISTICS} | _read_tensors(path)
    _require_fit(tensors, shape, path)
    return tensors


def _require_fit(tensors: Mapping[str, Tensor], shape: PriorShape, source: Path) -> None:
    with torch.device("meta"):
        wanted = Prior(replace(shape, rank=0)).state_dict()
    faults = [
        f"{name}: {list(tensors[name].shape)} there, {list(tensor.shape)} here"
        for name, tensor in wanted.items()
        if name in tensors and tensors[name].shape != tensor.shape
    ]
    faults += [f"{name}: missing" for name in wanted if name not in tensors]
    faults += [f"{name}: not part of the prior" for name in tensors if name not in wanted]
    if faults:
        raise InputError(
            f"{source} does not fit a prior of {shape.layers} layers and width {shape.width}. "
            f"Name the prior that it was tuned from.{listing(faults, 6)}"
        )


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(stored, dict) or not all(isinstance(t, Tensor) for t in stored.values()):
        raise InputError(f"{path} holds something other than a prior's tensors")
    return {name: tensor.float() for name, tensor in stored.items()}


def _unpickle(path: Path) -> Any:
    """Tensors and containers only. A pipeline's output class becomes a plain dictionary."""
    if not path.is_file():
        raise SampleError(f"{path}: there is no such file")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if code := sorted(name for name in names if not name.endswith("PipelineOutput")):
            raise SampleError(f"{path}: it names code ({', '.join(code)}), so it is not loaded")
        with torch.serialization.safe_globals([(_stand_in(), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, OSError) as error:
        raise SampleError(f"{path}: damaged, or not tensors written by torch.save") from error


def _stand_in() -> Any:
    return lambda *values: OrderedDict(zip(["image_embeds"], values, strict=False))


def write_pops(tensors: Mapping[str, Tensor], shape: PriorShape, folder: Path, base: bool) -> None:
    """learned_prior.pth, and with `base` the prior folder that pOps takes the statistics from."""
    plain = merged(tensors)
    torch.save({k: v.clone() for k, v in plain.items() if k not in STATISTICS}, folder / LEARNED)
    if base:
        (folder / "prior").mkdir()
        save_file(plain, folder / "prior/diffusion_pytorch_model.safetensors", {"format": "pt"})
        settings = {
            "_class_name": "PriorTransformer",
            "num_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "attention_head_dim": shape.width // shape.heads,
            "embedding_dim": shape.embedding,
            "num_embeddings": shape.positions,
        }
        write_json(folder / "prior/config.json", settings | _FIXED)


def read_embedding(path: Path, width: int, encoder: str) -> Tensor:
    """A saved embedding (width,). If the file records its encoder, that must be `encoder`."""
    if path.suffix == ".pth":
        stored = _unpickle(path)
        embedding = stored.get("image_embeds") if isinstance(stored, dict) else stored
    else:
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {}).get(_KEY, "{}"))
                embedding = file.get_tensor("image_embeds")
        except (OSError, ValueError, SafetensorError) as error:
            raise SampleError(f"{path}: not a saved embedding ({error})") from error
        require_version(about.get("format", _FORMAT), _FORMAT, path)
        if about.get("encoder", encoder) != encoder:
            raise SampleError(f"{path}: it was made with another encoder than this operator's")
    return checked_embedding(embedding, width, path)


def checked_embedding(embedding: object, width: int, name: object) -> Tensor:
    if not isinstance(embedding, Tensor) or not torch.isfinite(embedding).all():
        raise SampleError(f"{name}: it holds no image_embeds of finite numbers")
    if embedding.shape not in ((width,), (1, width)):
        shape = list(embedding.shape)
        raise SampleError(f"{name}: its shape is {shape}, and this encoder's is [1, {width}]")
    return embedding.detach().float().reshape(width)


def write_embedding(path: Path, embedding: Tensor, encoder: str) -> None:
    about = json.dumps({"format": _FORMAT, "encoder": encoder})
    data = save({"image_embeds": embedding[None].cpu().contiguous()}, {_KEY: about})
    with replacing(path) as partial:
        partial.write_bytes(data)  # `save_file` would make it readable only by its owner.


def write_pops_embedding(path: Path, embedding: Tensor, negative: Tensor) -> None:
    module = "diffusers.pipelines.kandinsky.pipeline_kandinsky_prior"
    kind = hub.import_diffusers(module, "Writing pOps' files").KandinskyPriorPipelineOutput
    with replacing(path) as partial:
        torch.save(kind(embedding[None].cpu().clone(), negative.cpu()), partial)
