"""The sections that say which model a run starts from, and which of its weights are trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from modelyard.config.paths import NameOrPath
from modelyard.config.section import Section


class VlmModelConfig(Section):
    """The model to start from. A word alone is its name."""

    shorthand = "name"

    name: NameOrPath = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """The hub id or folder of a transformers image-text-to-text or causal language model."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The run records the commit that it resolves to."""
    processor: NameOrPath | None = None
    """Where the tokenizer and processor are, if not with the model."""
    processor_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings of the image processor, such as `do_image_splitting` or `do_pan_and_scan`."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """The attention kernel. `auto` is FlashAttention 2 where it is installed and can run, or
    SDPA."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """The type in which the frozen base under LoRA is held. `auto` is bf16 if the run's precision
    is; in an fp16 run, it is fp16 for the linear layers. Trained weights are always fp32."""


class LoraConfig(Section):
    """Low-rank adapters, by peft. A number alone is the rank."""

    shorthand = "rank"

    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """Adapters are scaled by this over the rank. Twice the rank if left out."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout on the adapters' input."""
    targets: Literal["all"] | Annotated[tuple[str, ...], Field(min_length=1)] = "all"
    """Linear layers, by the end of their names (`q_proj`) or by pattern. `all` is every one but
    the head and the projector's. Frozen parts get no adapters."""
    init: bool | Literal["gaussian"] = True
    """peft's `init_lora_weights`. With false, the adapters change the model from the start."""
    adapter: NameOrPath | None = None
    """A peft adapter to continue training. It brings its own rank, alpha and targets."""


class FreezeConfig(Section):
    """Parts that are neither trained nor given adapters."""

    vision: bool = True
    """The vision tower. While it is frozen, it runs once for each distinct image."""
    projector: bool = True
    """The layers between the tower and the language model."""
    language: bool = False
    """The language model and its head."""
    modules: tuple[str, ...] = ()
    """Patterns of other modules to freeze entirely, such as `model.visual.blocks.*`."""
    train_layers: int | None = None
    """Train only this many of the language model's last layers, or if negative, of its first."""
    spread_layers: bool = False
    """Instead cut the layers into `train_layers` equal groups, and train the last of each."""

    @model_validator(mode="after")
    def _layers_apply(self) -> Self:
        if self.train_layers == 0 or (self.train_layers and self.language):
            raise ValueError("train_layers must not be 0, and needs language: false")
        if self.spread_layers and (self.train_layers or 0) < 1:
            raise ValueError("spread_layers needs a positive train_layers")
        return self
