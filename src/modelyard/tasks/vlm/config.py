"""The `task` section of a vision-language or language model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from modelyard.config.paths import Location
from modelyard.config.section import Section
from modelyard.config.spellings import respell
from modelyard.engine.config import Precision, TaskConfig
from modelyard.tasks.vlm.model_config import FreezeConfig, LoraConfig, VlmModelConfig
from modelyard.tasks.vlm.records.config import MediaConfig, RecordsConfig
from modelyard.tasks.vlm.records.record import Purpose
from modelyard.tasks.vlm.template_names import TemplateName

AnswerMetric = Literal[
    "relaxed_accuracy", "exact_match", "anls", "cer", "wer", "rouge_l", "valid_json", "json_fields"
]
_ACCURACIES: tuple[AnswerMetric, ...] = ("relaxed_accuracy", "exact_match")


class PreferenceConfig(Section):
    """The loss of the stages `dpo` and `kto`. A word alone is `loss`."""

    shorthand = "loss"

    loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] = "sigmoid"
    """For `dpo`. `sigmoid` is DPO itself. `orpo` and `simpo` need no reference."""
    beta: PositiveFloat = 0.1
    """The scale of the rewards. With a reference, a higher one keeps the model closer to it."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """For `sigmoid`: the share of pairs that are thought to be ranked wrongly."""
    margin: NonNegativeFloat = 0.5
    """For `simpo`: how far the chosen reply's reward should lead. Its paper calls this gamma."""
    sft_weight: NonNegativeFloat = 0
    """For `dpo`: the weight of a further loss, the chosen reply's cross entropy per token."""
    desirable_weight: PositiveFloat = 1
    """For `kto`: the weight of a good reply."""
    undesirable_weight: PositiveFloat = 1
    """For `kto`: the weight of a bad reply."""

    def unused(self, stage: str) -> list[str]:
        """The keys that differ from their defaults, and that this stage and loss do not read."""
        read = {"kto": ["beta", "desirable_weight", "undesirable_weight"]}.get(stage, [])
        if stage == "dpo":
            own = {"sigmoid": ["label_smoothing"], "simpo": ["margin"]}.get(self.loss, [])
            read = ["loss", "beta", "sft_weight", *own]
        return [key for key in self.model_dump(exclude_defaults=True) if key not in read]


class AnswersConfig(Section):
    """Answers that are generated for validation records, before and after training."""

    shorthand = "limit"

    former_defaults: ClassVar = {"metrics": _ACCURACIES}

    limit: PositiveInt | None = 256
    """How many records are answered, spread evenly over the set. With null, all are."""
    metrics: Annotated[tuple[AnswerMetric, ...], Field(min_length=1)] = _ACCURACIES
    """How answers are compared with the truth."""
    max_new_tokens: PositiveInt = 64
    """The longest answer. It is also the default of `predict`."""
    before: bool = True
    """Score the model before step 1 as well."""


class VlmConfig(TaskConfig):
    """Fine-tune a vision-language model or a language model."""

    data_keys = ("data.train", "data.val", "data.on_error")
    _scoring_options = ("answers",)

    former_defaults: ClassVar = {
        "fast_path": True,
        "preference": PreferenceConfig(),
        "token_loss": "cross_entropy",
    }

    type: Literal["vlm"] = "vlm"
    """The task."""
    data: RecordsConfig
    """The records. A location alone is `train`."""
    media: MediaConfig = MediaConfig()
    """Limits on the size of images, and on the frames of videos."""
    model: VlmModelConfig = VlmModelConfig()
    """The model to start from. A word alone is its name."""
    stage: Literal["sft", "pretrain", "rm", "dpo", "kto"] = "sft"
    """`sft` learns the replies, and `pretrain` plain text. From ranked pairs, `dpo` learns to
    prefer the chosen reply, and `rm` a reward. `kto` learns from replies labelled good or bad."""
    preference: PreferenceConfig = PreferenceConfig()
    """The loss of the stages `dpo` and `kto`. A word alone is its kind."""
    tune: str | None = Field(None, pattern=r"^(full|(last|first|lora):[1-9]\d*)$", exclude=True)
    """What is trained, as in the other tasks: `lora:RANK`, the `last:N` or `first:N` layers, or
    `full` for all that is not frozen. It is saved as `lora` and `freeze.train_layers`."""
    lora: LoraConfig | None = LoraConfig()
    """Low-rank adapters. With null, the weights that are not frozen are trained themselves."""
    freeze: FreezeConfig = FreezeConfig()
    """Parts that stay as they are."""
    template: TemplateName | None = None
    """A named conversation format, instead of the model's own chat template."""
    chat_template: Location | None = None
    """A Jinja file, instead of the model's own chat template."""
    system: str | None = None
    """The system text of records that have none, instead of the template's."""
    enable_thinking: bool = True
    """With a reasoning template, train on thoughts. If false they are removed, and an empty
    thought is part of the prompt."""
    special_tokens: Literal["refuse", "split", "keep"] = "refuse"
    """What to do when a record's text contains a special token: `refuse` the record, `split` the
    token into ordinary ones, or `keep` it. Media tokens are never kept."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """The most tokens in a record, and in a packed row."""
    train_on_prompt: bool = False
    """Learn the prompts' text as well as the replies."""
    mask_history: bool = False
    """Learn only a conversation's last reply, and truncate its oldest turns first."""
    packing: Literal["auto", "none", "isolated", "joined"] = "auto"
    """Pack several records into each row of `max_length` tokens. `isolated` records cannot attend
    to each other, and `joined` ones see those before them. The batch size then counts rows. `auto`
    is joined for `pretrain` without streaming, where texts continue across rows, and otherwise
    none."""
    pack_window: PositiveInt = 1000
    """Rows are filled from this many neighbouring records at a time."""
    shuffle: bool = True
    """Shuffle the training records in each epoch."""
    group_by_length: bool = False
    """Put records of similar length into the same step."""
    group_by_image: bool = False
    """Put records about the same image into the same step, so that it is computed once."""
    fast_path: bool = True
    """Run models of known kinds as one packed row, with fused kernels and cached image features. If
    false, each record goes through transformers' own forward pass, as it does for other models."""
    pad_to_multiple_of: PositiveInt = 1
    """Pad each micro-batch to a multiple of this many tokens. No result depends on it."""
    loss: Literal["per_token", "per_sample", "per_micro_batch"] = "per_token"
    """How the loss is averaged: over the step's labelled tokens, over its records, or over its
    micro-batches. The last depends on how the step is divided."""
    token_loss: Literal["cross_entropy", "dft"] = "cross_entropy"
    """`dft` weighs each token's cross entropy by its probability. Validation does not."""
    loss_chunk_size: PositiveInt = 256
    """The most positions whose logits are in memory at a time. No result depends on it."""
    router_loss: NonNegativeFloat = 0
    """The weight of a mixture of experts' balancing loss."""
    answers: AnswersConfig | None = AnswersConfig()
    """Generated answers, scored against the records' last replies. A number alone is `limit`."""

    @property
    def compares(self) -> bool:
        """Whether the stage judges each record's last reply, rather than learns its text."""
        return self.stage not in ("sft", "pretrain")

    @property
    def purpose(self) -> Purpose:
        """What the records are read for."""
        return "rm" if self.stage == "dpo" else self.stage

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with what it was before step 1."""
        return self.stage in ("dpo", "kto") and self.preference.loss not in ("orpo", "simpo")

    def precision_on(self, device: str) -> Precision | None:
        return "bf16" if device == "mps" and self.lora and self.model.dtype != "fp32" else None

    @model_validator(mode="after")
    def _tune_is_spelled_out(self, info: ValidationInfo) -> Self:
        if self.tune:
            kind, _, number = self.tune.partition(":")
            layers = {"last": int(number or 0), "first": -int(number or 0)}.get(kind)
            whole = {"lora": None, "freeze.train_layers": layers}
            respell(self, "tune", {"lora.rank": int(number)} if kind == "lora" else whole, info)
        return self

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.template and self.chat_template:
            raise ValueError("give template or chat_template, not both")
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt and mask_history contradict each other")
        if self.group_by_length + self.group_by_image + (not self.shuffle) > 1:
            raise ValueError("choose one of group_by_length, group_by_image and shuffle: false")
        if self.model.dtype == "bf16" and not self.lora:
            raise ValueError("model.dtype bf16 is for a base under lora; see runtime.precision")
        return self

    @model_validator(mode="after")
    def _stage_takes_its_options(self) -> Self:
        if unused := self.preference.unused(self.stage):
            loss = f" with the loss {self.preference.loss}" if self.stage == "dpo" else ""
            raise ValueError(f"the stage {self.stage}{loss} does not use preference.{unused[0]}")
        if self.compares and self.packing not in ("auto", "none"):
            raise ValueError(f"the stage {self.stage} compares records, which cannot be packed")
        if self.compares and self.token_loss == "dft":
            raise ValueError("token_loss dft is for the stages sft and pretrain")
        if self.has_reference and self.data.streaming:
            raise ValueError(
                "the reference scores every record before step 1, so data.streaming saves nothing. "
                "Turn it off."
            )
        obstacles = {
            "train_on_prompt": self.train_on_prompt,
            "loss": self.loss != "per_token",
            "router_loss": self.router_loss,
            "lora.dropout": self.lora and self.lora.dropout,
        }
        if self.stage in ("dpo", "kto") and (found := [k for k, on in obstacles.items() if on]):
            raise ValueError(
                f"the stage {self.stage} scores each last reply as a whole, without dropout. "
                f"Leave out {', '.join(found)}."
            )
        return self
