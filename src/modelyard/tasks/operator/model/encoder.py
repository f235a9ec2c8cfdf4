"""The frozen CLIP or SigLIP model. It is loaded only when the cache lacks an embedding."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from modelyard import hub
from modelyard.engine.device.hardware import numerics
from modelyard.engine.features import FeatureCache, pixel_key
from modelyard.errors import InputError, listing
from modelyard.tasks.operator.config import KANDINSKY_DECODER, EncoderConfig

# By model type: the classes of the image and of the text tower.
_TOWERS = {
    "clip": ("CLIPVisionModelWithProjection", "CLIPTextModelWithProjection"),
    "siglip": ("SiglipVisionModel", "SiglipTextModel"),
    "siglip2": ("Siglip2VisionModel", "Siglip2TextModel"),
}
_SUBFOLDERS = {
    "image": "image_encoder",
    "processor": "image_processor",
    "text": "text_encoder",
    "tokenizer": "tokenizer",
}
_NEEDED = {"processor": "preprocessor_config.json", "tokenizer": "tokenizer_config.json"}
_ACCELERATOR_BATCH = 8
_KANDINSKY_WIDTH = 1280
_KANDINSKYS = re.compile("kandinsky-2-2-prior|CLIP-ViT-bigG-14-laion2B", re.IGNORECASE)


class FrozenEncoder:
    """Embeds images and texts in the current autocast precision. Batching changes no result."""

    def __init__(self, config: EncoderConfig, revisions: Mapping[str, str] | None = None) -> None:
        text = config.text or config.name
        self.config, self.revisions = config, dict(revisions or {})
        self._names = {
            "image": config.name,
            "processor": config.processor or config.name,
            "text": text,
            "tokenizer": config.tokenizer or text,
        }
        self._parts: dict[str, hub.ModelFiles] = {}
        self._loaded: dict[Any, Any] = {}
        self._remembered_text = functools.lru_cache(4096)(self._text)
        settings = self._part("image").settings()
        self.family = str(settings.get("model_type")).partition("_")[0]
        if self.family not in _TOWERS:
            raise InputError(
                f"{config.name} is a {settings.get('model_type')} model. Name a CLIP or SigLIP one."
            )
        self.identity = self._part("image").digest()
        if self.family == "clip":
            self.width: int = settings.get("projection_dim", 512)
        else:
            self.width = (settings.get("vision_config") or settings).get("hidden_size", 768)
        processor = self._part("processor").settings(self._processor_file())
        self._shaping = f"{self.identity} {json.dumps(processor, sort_keys=True)}"

    @classmethod
    def of(cls, card: Mapping[str, Any]) -> "FrozenEncoder":
        """The encoder that `card()` describes."""
        config = EncoderConfig.model_construct(**card["config"])
        encoder = cls(config, card["revisions"])
        if encoder.identity != card["identity"]:
            raise InputError(
                f"{config.name} no longer holds the weights that the operator was trained with"
            )
        return encoder

    def card(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(mode="json"),
            "revisions": self.revisions,
            "identity": self.identity,
        }

    @property
    def decoder(self) -> str | None:
        """The pipeline that is known to render its embeddings."""
        # A copy of Kandinsky's repository may have any name.
        is_copy = (
            self.width == _KANDINSKY_WIDTH
            and self._part("image").folder.with_name("prior").is_dir()
        )
        return KANDINSKY_DECODER if is_copy or _KANDINSKYS.search(self.config.name) else None

    def _part(self, role: str) -> hub.ModelFiles:
        if role not in self._parts:
            name = self._names[role]
            part = hub.find(
                name, _SUBFOLDERS[role], self.revisions.get(name), _NEEDED.get(role, "config.json")
            )
            self._parts[role] = part
            if part.revision:
                self.revisions[name] = part.revision
        return self._parts[role]

    def _processor_file(self) -> str:
        older = self._part("processor").folder / "preprocessor_config.json"
        newer = older.with_name("processor_config.json")
        return newer.name if newer.exists() and not older.exists() else older.name

    def text_width(self) -> int:
        """The width of the text tower's token states."""
        settings = self._part("text").settings()
        default = 512 if self.family == "clip" else 768
        return (settings.get("text_config") or settings).get("hidden_size", default)

    def require_short(self, texts: Sequence[str], limit: int) -> None:
        settings = self._part("text").settings()
        default = 77 if self.family == "clip" else 64
        own = (settings.get("text_config") or settings).get("max_position_embeddings", default)
        tokens, limit = self._helper("tokenizer")(list(texts))["input_ids"], min(limit, own)
        if long := [f"{t!r:.80}" for t, ids in zip(texts, tokens, strict=True) if len(ids) > limit]:
            raise InputError(f"these texts have over {limit} tokens. Shorten them:{listing(long)}")

    def describe(self) -> str:
        """A cache key for all that affects an embedding, except the image and the machine."""
        return f"{self._shaping} {_library_version()}"

    def images(
        self, images: Sequence[np.ndarray], device: torch.device, keep: Sequence[bool] = ()
    ) -> Tensor:
        """Embed uint8 HxWx3 images as (N, width). Those with a false `keep` are not cached."""

        def embed(batch: list[np.ndarray]) -> Tensor:
            return self._embed(self._process([*map(Image.fromarray, batch)]), device)

        keys = [pixel_key(each) for each in images]
        one_off = {key for key, kept in zip(keys, keep, strict=False) if not kept}
        size = 1 if device.type == "cpu" else _ACCELERATOR_BATCH
        cache = FeatureCache(self.describe(), device, size)
        return cache.encode(keys, images, embed, one_off).to(device)

    def blank(self, device: torch.device) -> Tensor:
        """The embedding of an all-zero pixel tensor: the Kandinsky decoder's negative."""
        inputs = self._process([Image.new("RGB", (64, 64))])
        inputs["pixel_values"] = torch.zeros_like(inputs["pixel_values"])
        return self._embed(inputs, device)

    def _process(self, images: list[Image.Image]) -> dict[str, Tensor]:
        return dict(self._helper("processor")(images=images, return_tensors="pt"))

    @torch.no_grad()
    def _embed(self, inputs: dict[str, Tensor], device: torch.device) -> Tensor:
        output = self._tower("image", device)(**{k: v.to(device) for k, v in inputs.items()})
        return (output.image_embeds if self.family == "clip" else output.pooler_output).float()

    @torch.compiler.disable  # It reads the cache.
    def text(self, text: str, device: torch.device) -> tuple[Tensor, Tensor]:
        """The last layer's states of the text's own tokens, and its projected embedding."""
        return self._remembered_text(text, device, numerics(device))

    @functools.cached_property
    def _text_identity(self) -> str:
        files = sorted(self._part("tokenizer").folder.glob("*"))
        vocabulary = [p for p in files if p.name.startswith(("token", "vocab", "merges", "spiece"))]
        digest = xxhash.xxh3_64_hexdigest(b"".join(p.read_bytes() for p in vocabulary))
        return f"{self._part('text').digest()} {digest}"

    @torch.no_grad()
    def _text(self, text: str, device: torch.device, _numerics: str) -> tuple[Tensor, Tensor]:
        cache = FeatureCache(f"{self._text_identity} {_library_version()}", device, 1)
        if stored := cache.get(text):
            return stored["states"].to(device), stored["embedding"].to(device)
        tower, tokenizer = self._tower("text", device), self._helper("tokenizer")
        ids, limit = tokenizer(text)["input_ids"], tower.config.max_position_embeddings
        if len(ids) > limit:
            raise InputError(f"{text!r:.80} has {len(ids)} tokens, and the encoder takes {limit}")
        # SigLIP was trained to attend to its padding, and pools the last position.
        padding = [] if self.family == "clip" else [tokenizer.pad_token_id] * (limit - len(ids))
        output = tower(input_ids=torch.tensor([ids + padding], device=device))
        states = output.last_hidden_state[0, : len(ids)].float().clone()
        pooled = (output.text_embeds if self.family == "clip" else output.pooler_output)[0].float()
        cache.put(text, {"states": states.cpu(), "embedding": pooled.cpu()})
        return states, pooled

    def release(self) -> None:
        """Free the towers' memory. They are loaded again when they are needed."""
        self._loaded.clear()

    def _helper(self, role: str) -> Any:
        if role not in self._loaded:
            with _transformers(self._part(role)) as library:
                kind = library.AutoImageProcessor if role == "processor" else library.AutoTokenizer
                self._loaded[role] = kind.from_pretrained(self._part(role).folder)
        return self._loaded[role]

    def _tower(self, role: str, device: torch.device) -> Any:
        key, part = (role, device, _dtype(device)), self._part(role)
        if key not in self._loaded:
            with _transformers(part) as library, torch.random.fork_rng(devices=[]):
                kind = getattr(library, _TOWERS[self.family][role == "text"])
                # A whole CLIP model states the projection's width outside its towers' settings.
                width = {"projection_dim": self.width} if self.family == "clip" else {}
                tower = hub.load(kind, part.folder, part=True, dtype=key[2], **width)
            self._loaded[key] = tower.to(device).eval().requires_grad_(False)
        return self._loaded[key]


@contextmanager
def _transformers(part: hub.ModelFiles) -> Iterator[Any]:
    with hub.explained("encoder", part.folder), hub.loading("operator", "An encoder") as library:
        yield library


def _dtype(device: torch.device) -> torch.dtype:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else torch.float32


@functools.cache
def _library_version() -> list[str]:
    return [each.version for each in metadata.distributions(name="transformers")][:1]
