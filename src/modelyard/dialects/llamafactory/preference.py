"""The keys of LLaMA-Factory's stages dpo and kto."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from modelyard.dialects.keys import Keys, given
from modelyard.dialects.llamafactory.scope import starting
from modelyard.dialects.source_config import SourceConfig
from modelyard.optim.config import Share


def read_preference(file: SourceConfig, stage: str) -> dict[str, Any] | None:
    others = starting("pref_ dpo_ kto_ simpo_ ppo_ ld_ ref_model reward_model")
    Keys(file).ignored("it belongs to another stage or loss", others)
    if stage not in ("dpo", "kto"):
        return None
    preference = _kto(file) if stage == "kto" else _dpo(file)
    if has_reference(preference):
        _require_own_reference(file)
    return given(**preference, beta=file.get("pref_beta", PositiveFloat, 0.1))


def has_reference(preference: dict[str, Any] | None) -> bool:
    return preference is not None and preference.get("loss") not in ("orpo", "simpo")


def _kto(file: SourceConfig) -> dict[str, Any]:
    file.only("pref_ftx", (0,), "the stage kto has no further supervised loss here.")
    file.note("KTO's baseline is the mean over the whole step, not over each micro-batch.")
    return {
        "desirable_weight": file.get("kto_chosen_weight", PositiveFloat),
        "undesirable_weight": file.get("kto_rejected_weight", PositiveFloat),
    }


def _dpo(file: SourceConfig) -> dict[str, Any]:
    if (loss := file.get("pref_loss", str, "sigmoid")) == "kto_pair":
        file.refuse("pref_loss", "kto_pair is not supported. Use the stage kto.")
    file.only("pref_bco_weight", (0,), "the BCO loss is not supported.")
    file.only("ld_alpha", (1,), "LD-DPO's weighting by length is not supported.")
    if (smoothing := file.get("dpo_label_smoothing", Share)) and loss != "sigmoid":
        file.error("dpo_label_smoothing", "it needs pref_loss: sigmoid.")
    return {
        "loss": loss,
        "label_smoothing": smoothing,
        "margin": file.get("simpo_gamma", NonNegativeFloat) if loss == "simpo" else None,
        "sft_weight": file.get("pref_ftx", NonNegativeFloat),
    }


def _require_own_reference(file: SourceConfig) -> None:
    """The reference is the model before step 1, so a file may name only that."""
    reason = "the reference is the model as it is before step 1. Leave this out."
    if file.get("ref_model", str) is None:
        if file.peek("adapter_name_or_path"):
            file.note(
                "the reference includes the adapter that is continued, as in TRL. LLaMA-Factory "
                "would compare with the base model alone."
            )
        return
    for key, own in (
        ("ref_model", "model_name_or_path"),
        ("ref_model_adapters", "adapter_name_or_path"),
        ("ref_model_quantization_bit", "quantization_bit"),
    ):
        if file.get(key, Any) != file.peek(own):
            file.refuse(key, f"it differs from {own}, but {reason}")
