"""Ways to see an embedding: a diffusers pipeline, the nearest images of a folder, and sheets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn.functional import normalize

from modelyard import hub
from modelyard.console import progress
from modelyard.errors import InputError
from modelyard.tasks.operator.config import DecoderConfig
from modelyard.tasks.operator.data.layouts import LayoutReader
from modelyard.tasks.operator.model.encoder import FrozenEncoder

Tile = tuple[str, Image.Image | None]
"""A title, and an image if there is one to show."""

_KANDINSKY_GUIDANCE, _DEPTH_STRENGTH = 4.0, 0.5
_LINE, _COLUMNS = 16, 8


class Gallery:
    """A folder's images with their embeddings, for nearest-neighbour search."""

    def __init__(self, folder: str, encoder: FrozenEncoder, device: torch.device) -> None:
        self.files = LayoutReader("skip").plain(folder)
        rows = []
        with progress("encoding the gallery", len(self.files), "images") as advance:
            for start in range(0, len(self.files), 8):
                pixels = [np.asarray(file.image()) for file in self.files[start : start + 8]]
                rows.append(encoder.images(pixels, device))
                advance(len(pixels))
        self._directions = normalize(torch.cat(rows))

    def nearest(self, embedding: Tensor, count: int = 3) -> list[tuple[str, float]]:
        """Paths with their cosines, the nearest first."""
        best = (self._directions @ normalize(embedding, dim=0)).topk(min(count, len(self.files)))
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [(self.files[index].name, cosine) for index, cosine in pairs]


class ImageDecoder:
    """Renders embeddings as images with a diffusers pipeline."""

    def __init__(self, config: DecoderConfig, encoder: FrozenEncoder, device: torch.device) -> None:
        self.config, self.device = config, device
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32
        try:
            with (
                hub.loading("operator", "Rendering") as transformers,
                torch.random.fork_rng(devices=[]),
            ):
                self._pipeline, width = (
                    self._with_adapter(transformers) if config.ip_adapter else self._plain()
                )
        except (OSError, ValueError, RuntimeError, KeyError) as error:
            raise hub.unavailable("decoder", config.name, error) from error
        if width != encoder.width:
            raise InputError(
                f"{config.ip_adapter or config.name} renders embeddings of {width} numbers, and "
                f"{encoder.config.name} makes {encoder.width}. Name a decoder that was trained "
                "for this encoder, or use a gallery."
            )
        self._pipeline.set_progress_bar_config(disable=True)
        self._pipeline.to(device)
        zeros = torch.zeros(1, width, device=device)
        self._negative = zeros if config.ip_adapter else encoder.blank(device)

    def _plain(self) -> tuple[Any, int]:
        index = hub.find(self.config.name, "unet", needed="model_index.json").folder.parent / "movq"
        if not index.is_dir():
            raise InputError(
                f"{self.config.name} is not a Kandinsky 2.2 decoder. Add an IP-Adapter."
            )
        pipeline = self._load(_diffusers().KandinskyV22Pipeline, self.config.name)
        return pipeline, pipeline.unet.config.encoder_hid_dim

    def _with_adapter(self, transformers: Any) -> tuple[Any, int]:
        config, library, parts = self.config, _diffusers(), {}
        weights = Path(config.ip_adapter or "")
        if not weights.is_file():
            if weights.is_absolute() or len(weights.parts) < 3:
                raise InputError(f"{weights} is neither a file nor OWNER/REPOSITORY/PATH")
            weights = hub.fetch_file("/".join(weights.parts[:2]), "/".join(weights.parts[2:]))
        if config.controlnet:
            parts["controlnet"] = self._load(library.ControlNetModel, config.controlnet)
            self._depth = transformers.pipeline(
                "depth-estimation", config.depth, device=self.device
            )
        pipeline = self._load(library.AutoPipelineForText2Image, config.name, **parts)
        pipeline.load_ip_adapter(str(weights.parent), "", weights.name, image_encoder_folder=None)
        projection = pipeline.unet.encoder_hid_proj.image_projection_layers[0]
        if not hasattr(projection, "image_embeds"):
            raise InputError(f"{weights} reads token states. Name a plain IP-Adapter, not a Plus.")
        return pipeline, projection.image_embeds.in_features

    def _load(self, kind: Any, name: str, **parts: Any) -> Any:
        return kind.from_pretrained(name, dtype=self._dtype, **parts)

    def render(self, embedding: Tensor, seed: int, first: Image.Image | None = None) -> Image.Image:
        """`first` is the image whose depth a ControlNet keeps."""
        config = self.config
        pair = torch.cat([self._negative, embedding[None].to(self.device)]).to(self._dtype)
        inputs: dict[str, Any] = {"prompt": "", "ip_adapter_image_embeds": [pair[:, None]]}
        if not config.ip_adapter:
            inputs = {"negative_image_embeds": pair[:1], "image_embeds": pair[1:]}
            inputs["guidance_scale"] = _KANDINSKY_GUIDANCE
        elif config.controlnet:
            if first is None:
                raise InputError("a depth ControlNet needs an image as the first input")
            depth = self._depth(ImageOps.fit(first, (config.size, config.size)))["depth"]
            inputs |= {"image": depth.convert("RGB")}
            inputs |= {"controlnet_conditioning_scale": _DEPTH_STRENGTH}
        with progress("rendering", config.steps, "steps") as advance:
            return self._pipeline(
                **inputs,
                height=config.size,
                width=config.size,
                num_inference_steps=config.steps,
                generator=torch.Generator().manual_seed(seed),
                callback_on_step_end=lambda *_: advance(1) or {},
            ).images[0]


def _diffusers() -> Any:
    library = hub.import_diffusers("diffusers", "Rendering")
    library.logging.disable_progress_bar()
    return library


def sheet(rows: Sequence[Sequence[Tile]], side: int) -> Image.Image:
    """A page of titled tiles. A long row wraps to the next line."""
    lines = [row[n : n + _COLUMNS] for row in rows for n in range(0, len(row), _COLUMNS)]
    width, height = side + 4, side + _LINE + 4
    page = Image.new("RGB", (width * max(map(len, lines)), height * len(lines)), "white")
    for y, line in enumerate(lines):
        for x, (title, image) in enumerate(line):
            tile = Image.new("RGB", (side, side + _LINE), "#eeeeee" if image else "white")
            ImageDraw.Draw(tile).text((2, 2), title, fill="black")
            if image:
                tile.paste(ImageOps.pad(image, (side, side), color="white"), (0, _LINE))
            page.paste(tile, (x * width + 2, y * height + 2))
    return page
