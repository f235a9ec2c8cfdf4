"""The vision side of a model, run apart from its decoder. A frozen tower sees each image once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.engine.device.transfer import to_device
from modelyard.engine.features import FeatureCache, digest, digest_tensors
from modelyard.errors import InputError
from modelyard.tasks.vlm.data.media_loader import MediaLoader
from modelyard.tasks.vlm.parts import ModelParts
from modelyard.tasks.vlm.pretrained import transformers
from modelyard.tasks.vlm.runners import unfused
from modelyard.tasks.vlm.text.media_processor import Inputs

_LLAVA_LIKE = ("gemma3", "llava", "llava_next", "internvl")
_SMALL_TILE = 1024  # patches
# What the whole model's config says of its image features.
_CHOICES = (
    *("vision_feature_layer", "vision_feature_select_strategy", "image_grid_pinpoints"),
    *("mm_tokens_per_image", "downsample_ratio", "projector_hidden_act"),
)


def is_llava_like(config: Any) -> bool:
    """Whether the model projects tiles of one size, and puts the result in its image tokens."""
    return config.model_type in _LLAVA_LIKE and config.vision_config.model_type != "pixtral"


def grid_of(inputs: Inputs) -> Tensor:
    return inputs["image_grid_thw" if "image_grid_thw" in inputs else "video_grid_thw"]


def _joined(parts: Iterable[Any], device: torch.device) -> Tensor:
    """Tensors are joined on the device, which spares the host a copy of them all."""
    return torch.cat([to_device(each, device) for each in parts])


def _in_batches(device: torch.device) -> bool:
    """Whether to batch images. Batching changes their rounding, so a repeatable run does not."""
    return device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()


def _geometry(visual: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
    """Precompute what Qwen's towers derive from the grids, to avoid a GPU sync in every block."""
    derive, merge = import_module("transformers.vision_utils"), visual.spatial_merge_size
    edges = {"seqlen": derive.get_vision_cu_seqlens(grids)}
    tensors = {"position_ids": derive.get_vision_position_ids(grids, merge)}
    if hasattr(visual, "window_size"):
        tensors["window_index"], edges["window_seqlen"] = derive.get_vision_window_index(
            grids, merge, visual.window_size, visual.patch_size
        )
    if hasattr(visual, "num_grid_per_side"):
        side = visual.num_grid_per_side
        method = visual.interpolation_mode, visual.interpolation_align_corners
        pair = derive.get_vision_interpolation_indices_and_weights(grids, side, *method, merge)
        tensors["interp_indices"], tensors["interp_weights"] = pair
    geometry: dict[str, Any] = {name: to_device(each, device) for name, each in tensors.items()}
    # FlashAttention reads the images' edges on the device, and the other kernels on the host.
    flash = "flash" in visual.config._attn_implementation
    for name, each in edges.items():
        geometry[f"cu_{name}s"] = to_device(each, device) if flash else each
        geometry[f"max_{name}"] = int(each.diff().max())
    return geometry


class _Regroup(nn.Module):
    """Stands in for a projector, and returns its input with a row for each token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-2], -1, self.width * x.shape[-1])


class VisionTower:
    """Computes image features in levels: token embeddings, then any that later layers add."""

    def __init__(self, model: Any, media_loader: MediaLoader, whole_units: bool) -> None:
        """With `whole_units`, the user's own shard units may hold both tower and projector."""
        self._model, self._core, self._media_loader = model, model.model, media_loader
        self._parts = parts = ModelParts(model)
        self._qwen = hasattr(self._core, "visual")
        self._llava = is_llava_like(model.config)
        self._projectors = ["multi_modal_projector" if self._llava else "connector"]
        if self._qwen:
            deep = range(len(getattr(self._core.visual, "deepstack_merger_list", ())))
            later = [f"visual.deepstack_merger_list.{n}" for n in deep]
            self._projectors = ["visual.merger", *later]
        trained = {parts.of(name) for name, p in model.named_parameters() if p.requires_grad}
        self.trained = bool(trained - {"language"})
        self._projects = "projector" in trained
        # LLaVA-NeXT crops the projector's output, and ends each row of it with a learnt vector.
        self._newline = hasattr(self._core, "image_newline")
        inseparable = self._projects and (whole_units or self._newline)
        self._frozen = "vision" not in trained and not inseparable

    def unsharded(self) -> list[str]:
        """The modules whose output is cached."""
        if not self._frozen:
            return []
        tower = self._parts.tower
        if not self._projects:
            return [str(tower)] if self._qwen else [str(tower), f"model.{self._projectors[0]}"]
        names = [f"{tower}.{name}" for name, _ in self._model.get_submodule(tower).named_children()]
        return [name for name in names if self._parts.of(name) == "vision"]

    def choose_attention(self, device: torch.device) -> None:
        """Give a frozen tower of small, whole tiles the faster kernel on this machine."""
        if self._frozen and not self._qwen:
            tower = self._model.get_submodule(self._parts.tower)
            tokens = (tower.config.image_size // tower.config.patch_size) ** 2
            if tokens <= _SMALL_TILE and unfused.is_faster(device, tower.dtype):
                tower.config._attn_implementation = unfused.for_towers()

    def weights_changed(self) -> None:
        if cache := self._media_loader.features:
            cache.encoder = self._identity()

    def open_cache(self, device: torch.device) -> None:
        """Call it in every forward pass. Loader workers start after the first, and copy it."""
        if self._frozen and not self._media_loader.features:
            # Images differ in shape, so padding cannot make batches alike. 0 stands for any batch.
            size = 0 if _in_batches(device) else 1
            self._media_loader.features = FeatureCache(self._identity(), device, size)

    def _identity(self) -> str:
        weights = digest(nn.ModuleList(map(self._model.get_submodule, self.unsharded())))
        if self._newline:
            weights += digest_tensors({"newline": self._core.image_newline.detach()})
        config = self._model.config
        vision, choices = config.vision_config, [getattr(config, name, None) for name in _CHOICES]
        return (
            f"{weights} {transformers.__version__} {self._projects} {vision._attn_implementation} "
            f"{vision.to_json_string()} {choices} {self._media_loader.media_processor.settings()}"
        )

    def features(
        self, media: Mapping[str, Inputs], device: torch.device
    ) -> tuple[list[Tensor], list[int]]:
        """Each level's rows for all the images, and how many of them each image has."""
        if not self._frozen:
            return self._run(list(media.values()), device)
        # An earlier micro-batch may have stored some since the loader looked.
        known = {
            key: inputs if "level 0" in inputs else self._media_loader.recall(key) or {}
            for key, inputs in media.items()
        }
        missing = [key for key, stored in known.items() if not stored]
        for keys in [missing] if missing and _in_batches(device) else [[key] for key in missing]:
            known |= self._encode({key: media[key] for key in keys}, device)
        found = known.values()
        levels = [
            _joined((each[f"level {level}"] for each in found), device)
            for level in range(len(self._projectors))
        ]
        if self._projects:
            levels = list(map(self._project, self._projectors, levels))
        return levels, [len(each["level 0"]) for each in found]

    def _encode(self, media: Mapping[str, Inputs], device: torch.device) -> dict[str, Inputs]:
        """Run the frozen tower on these images together, and cache each one's features."""
        self._model.get_submodule(self._parts.tower).eval()
        with torch.no_grad(), self._before_projectors():
            levels, counts = self._run(list(media.values()), device)
        found = {}
        for key, own in zip(media, torch.stack(levels).cpu().split(counts, 1), strict=True):
            found[key] = {name: each for name, each in media[key].items() if "grid" in name}
            found[key] |= {f"level {n}": each.clone() for n, each in enumerate(own)}
            if self._media_loader.features:
                self._media_loader.features.put(key, found[key])
        return found

    def _run(self, media: Sequence[Inputs], device: torch.device) -> tuple[list[Tensor], list[int]]:
        """Run the tower in a single call, so that all ranks make the same number of calls."""
        if self._qwen:
            visual, grids = self._core.visual, torch.cat([grid_of(each) for each in media])
            pixels = [each.get("pixel_values", each.get("pixel_values_videos")) for each in media]
            output = visual(
                _joined(pixels, device).to(visual.dtype),
                grid_thw=grids,
                **_geometry(visual, grids, device),
            )
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            return levels, (grids.prod(1) // self._merged()).tolist()
        if self._llava:
            return self._run_llava(media, device)
        # Each image was processed alone, so its tiles are all real, and whole.
        tiles = _joined((each["pixel_values"][0] for each in media), device)
        tower = self._core.vision_model
        patches = [side // tower.patch_size for side in tiles.shape[2:]]
        whole = tiles.new_ones(len(tiles), *patches, dtype=torch.bool)
        states = tower(tiles.to(self._core.dtype), patch_attention_mask=whole).last_hidden_state
        rows = self._core.connector(states)
        counts = [rows.shape[1] * each["pixel_values"].shape[1] for each in media]
        return [rows.flatten(0, 1)], counts

    def _run_llava(
        self, media: Sequence[Inputs], device: torch.device
    ) -> tuple[list[Tensor], list[int]]:
        tiles = _joined((each["pixel_values"].flatten(0, -4) for each in media), device)
        sizes = [torch.cat([each["image_sizes"] for each in media])] if self._newline else []
        output = self._core.get_image_features(tiles.to(self._core.dtype), *sizes, return_dict=True)
        rows, token = torch.cat(list(output.pooler_output)), self._model.config.image_token_id
        counts = [int((each["input_ids"] == token).sum()) for each in media]
        if sum(counts) != len(rows):
            raise InputError(
                f"task.model: the processor writes {sum(counts):,} tokens for its images, and the "
                f"model makes {len(rows):,}. Do they belong together?"
            )
        return [rows], counts

    def _merged(self) -> int:
        """How many patches make a token."""
        core = self._core
        if self._llava:  # Only Gemma's projector pools.
            return getattr(core.multi_modal_projector, "kernel_size", 1) ** 2
        return (core.visual.spatial_merge_size if self._qwen else core.config.scale_factor) ** 2

    @contextmanager
    def _before_projectors(self) -> Iterator[None]:
        """Leave out the projectors if they are trained."""
        held = {name: self._core.get_submodule(name) for name in self._projectors if self._projects}
        try:
            for name in held:
                self._core.set_submodule(name, _Regroup(self._merged()))
            yield
        finally:
            for name, module in held.items():
                self._core.set_submodule(name, module)

    def _project(self, name: str, rows: Tensor) -> Tensor:
        patches = rows.view(-1, rows.shape[1] // self._merged())
        core = self._core
        # These projectors pool within a tile.
        if tokens := getattr(core, "image_seq_len", getattr(core.config, "mm_tokens_per_image", 0)):
            patches = patches.unflatten(0, (-1, tokens * self._merged()))
        return core.get_submodule(name)(patches).flatten(0, -2)
