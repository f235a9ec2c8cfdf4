"""The sections that say which model a run starts from, and which of its weights are trained."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from modelyard.config.paths import NameOrPath
from modelyard.config.section import Section

_Names = tuple[Annotated[str, Field(pattern=r"\S")], ...]


def _require_defaults(section: Section, names: tuple[str, ...], reason: str) -> None:
    """Values are compared, since a run's stored config spells out every key."""
    for name in names:
        if getattr(section, name) != type(section).model_fields[name].default:
            raise ValueError(f"{name} {reason}")


class QuantizeConfig(Section):
    """A base whose linear layers are quantised by bitsandbytes. A number alone is the bits."""

    shorthand = "bits"

    bits: Literal[4, 8] = 4
    """The bits of each weight."""
    type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit number format."""
    double: bool = True
    """With 4 bits, quantise the blocks' scales too, which saves 0.37 bits for each weight."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.bits == 8:
            _require_defaults(self, ("type", "double"), "is for 4 bits only")
        return self


class VlmModelConfig(Section):
    """The model to start from. A word alone is its name."""

    shorthand = "name"
    former_defaults: ClassVar = {"quantize": None, "new_tokens": (), "new_special_tokens": ()}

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
    SDPA. In bf16 on a CPU without AMX, short sequences take plain matrix products."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """The type in which the frozen base under LoRA is held. `auto` is bf16 if the run's precision
    is; in an fp16 run, it is fp16 for the linear layers. Trained weights are always fp32."""
    quantize: QuantizeConfig | None = None
    """Hold the language model's linear layers in 4 or 8 bits, under adapters (QLoRA)."""
    new_tokens: _Names = ()
    """Tokens to add to the vocabulary. The embeddings grow if they must, and the new rows are
    trained, under LoRA too."""
    new_special_tokens: _Names = ()
    """The same, for tokens that are left out of decoded answers. Records may contain them."""

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        tokens = (*self.new_tokens, *self.new_special_tokens)
        if len(set(tokens)) < len(tokens):
            raise ValueError("new_tokens and new_special_tokens name a token twice")
        return self


class LoraConfig(Section):
    """Adapters, by peft. A number alone is the rank."""

    shorthand = "rank"
    former_defaults: ClassVar = {
        "method": "lora",
        "rank_stabilized": False,
        "block_size": 32,
        "train_modules": (),
    }

    method: Literal["lora", "dora", "oft"] = "lora"
    """`dora` also learns the length of each row of a weight. `oft` learns a rotation of each
    layer's input instead, and has no rank, alpha or dropout."""
    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """Adapters are scaled by this divided by the rank. It is twice the rank if left out."""
    rank_stabilized: bool = False
    """Divide alpha by the rank's square root instead (rsLoRA)."""
    block_size: Annotated[int, Field(ge=2)] = 32
    """For `oft`, how many inputs are rotated together."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout on the adapters' input."""
    targets: Literal["all"] | Annotated[tuple[str, ...], Field(min_length=1)] = "all"
    """Linear layers, by the end of their names (`q_proj`) or by pattern. `all` is every one but
    the head and the projector's. Frozen parts get no adapters."""
    train_modules: _Names = ()
    """Modules that are trained whole and saved with the adapters, by the end of their names
    (`lm_head`) or by pattern, even in a part that `freeze` names."""
    init: bool | str = True
    """peft's `init_lora_weights`: true, `gaussian`, `pissa`, or `pissa_niter_N` for a fast SVD of
    N iterations. With false, the adapters change the model from the start."""
    adapter: NameOrPath | None = None
    """A peft adapter to continue training. It brings its own method, rank, alpha, targets and
    trained modules."""

    @property
    def pissa(self) -> bool:
        """Whether new adapters start from their layers' largest singular vectors."""
        return str(self.init).startswith("pissa") and not self.adapter

    @field_validator("init", mode="before")
    @classmethod
    def _init_is_known(cls, init: object) -> object:
        if not isinstance(init, str) or re.fullmatch(r"gaussian|pissa(_niter_\d{1,3})?", init):
            return init
        if init.lower() in ("true", "false"):
            return init.lower() == "true"
        raise ValueError("must be true, false, gaussian, pissa, or such as pissa_niter_16")

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.method == "oft":
            unused = ("rank", "alpha", "rank_stabilized", "dropout")
            _require_defaults(self, unused, "means nothing to oft, whose size is block_size")
            if isinstance(self.init, str):
                raise ValueError("with oft, init is true or false")
        else:
            _require_defaults(self, ("block_size",), "is for the method oft")
        if self.method == "dora" and self.pissa:
            raise ValueError("choose dora or PiSSA, not both")
        return self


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
