"""A DeepPrivacy2 config's `discriminator` and `loss_fnc` sections, which come in pairs."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.dialects.deepprivacy2.calls import made, renamed
from modelyard.dialects.deepprivacy2.generators import stylegan_network
from modelyard.dialects.keys import ONLY_SPEED, Keys, given
from modelyard.dialects.source_config import SourceConfig

_LOSSES = {"SG2Discriminator": "StyleGAN2Loss", "ProjectedDiscriminator": "ProjectedGANLoss"}
_BACKBONES = ("_make_vit_timm", "_make_resnet50_clip", "_make_resnet50", "_make_efficientnet")
# timm's names for the same weights, by architecture and the end of the checkpoint's URL.
_VIT_WEIGHTS = {
    ("vit_base_patch16_224", "mae_pretrain_vit_base.pth"): "mae",
    ("vit_large_patch16_224", "mae_pretrain_vit_large.pth"): "mae",
    ("vit_huge_patch14_224", "mae_pretrain_vit_huge.pth"): "mae",
    ("vit_small_patch16_224", "dino_deitsmall16_pretrain.pth"): "dino",
    ("vit_base_patch16_224", "dino_vitbase16_pretrain.pth"): "dino",
}


def translate(file: SourceConfig) -> dict[str, Any]:
    """The sections `discriminator` and `loss` of the task."""
    kind = made(file, "discriminator", *_LOSSES)
    loss = made(file, "loss_fnc", *([_LOSSES[kind]] if kind else _LOSSES.values()))
    task: dict[str, Any] = {}
    if kind == "SG2Discriminator":
        task["discriminator"] = {
            **stylegan_network(file, "discriminator", "fix_residual"),
            **renamed(file, "discriminator", {"input_condition": ("condition", bool)}),
            "strided_groups": True,
        }
    elif kind:
        task["discriminator"] = {"projected": _projected(Keys(file, "discriminator"))}
    if loss == "StyleGAN2Loss":
        task["loss"] = _stylegan_loss(file)
    elif loss and kind:
        name = file.get("loss_fnc.loss_type", Literal["hinge", "masked-hinge"], "hinge")
        task["loss"] = {"adversarial": name.replace("-", "_")}
        task["discriminator"]["projected"]["blur"] = _blur(file)
    elif loss:
        file.refuse("loss_fnc", f"{loss} needs a ProjectedDiscriminator")
    return task


def _stylegan_loss(file: SourceConfig) -> dict[str, Any]:
    file.only("loss_fnc.pl_reg_opts.weight", (0,), "there is no path-length regularisation")
    others = [name for name in file.names("loss_fnc.pl_reg_opts") if name != "weight"]
    file.ignored("its weight is 0", *(f"loss_fnc.pl_reg_opts.{name}" for name in others))
    every = file.get("loss_fnc.lazy_reg_interval", PositiveInt, 16)
    if not file.get("loss_fnc.lazy_regularization", bool, True):
        every = 1
        file.note("without lazy regularisation, R1 is computed at every step, not switched off")
    hole_only = file.get("loss_fnc.r1_opts.mask_out", bool, False)
    scaled = file.get("loss_fnc.r1_opts.mask_out_scale", bool, False) and hole_only
    r1 = {
        "weight": file.get("loss_fnc.r1_opts.lambd", NonNegativeFloat, 5),
        "every": every,
        "hole_only": hole_only,
        "per_pixel": scaled,
        "times_size": scaled,
    }
    return {"r1": r1, "drift": file.get("loss_fnc.EP_lambd", NonNegativeFloat, 0.001)}


def _blur(file: SourceConfig) -> dict[str, Any] | None:
    images = file.get("loss_fnc.aug_fade_kimg", NonNegativeInt, 0)  # despite its name
    sigma = file.get("loss_fnc.blur_init_sigma", NonNegativeFloat, 0)
    return {"images": images, "sigma": sigma} if images and sigma else None


def _projected(keys: Keys) -> dict[str, Any]:
    keys.only("num_discs", 4, "each of a backbone's four projected maps has a head")
    keys.only("patch", True, "the heads score patches")
    keys.only("last_ksize", 3, "the heads end in a 3x3 convolution")
    backbones = keys.items("backbones")
    widths = {each.get("cout", PositiveInt, 64) for each in backbones}
    if len(widths) > 1:
        keys.refuse("backbones", "all must have the same cout")
    return {
        "backbones": list(map(_backbone, backbones)),
        "width": max(widths, default=64),
        "augment": keys.get("diffaug_policy", list[Literal["color", "cutout"]], []),
    }


def _backbone(keys: Keys) -> dict[str, Any]:
    keys.only("input_BGR", False, "timm's models take RGB")
    keys.only("proj_type", 2, "features are mixed across both channels and scales")
    keys.only("eval_mode", True, "backbones stay in evaluation mode")
    keys.ignored(ONLY_SPEED, "jit_script")
    return given(
        name=_timm_name(keys / "backbone_cfg"),
        size=keys.get("interp_size", tuple[PositiveInt, PositiveInt]),
        mean=keys.get("mean", tuple[float, float, float]),
        std=keys.get("std", tuple[PositiveFloat, PositiveFloat, PositiveFloat]),
    )


def _timm_name(call: Keys) -> str | None:
    kind = made(call.file, call.path, *_BACKBONES)
    if kind == "_make_resnet50_clip":
        call.only("clip_type", "RN50", "only CLIP's ResNet-50 is translated")
        return "resnet50_clip.openai"
    if kind == "_make_efficientnet":
        return call.need("model_type", str, None)
    if kind is None:
        return None
    is_vit = kind == "_make_vit_timm"
    name = call.need("model_name", str, None) if is_vit else "resnet50.tv_in1k"
    if not (weights := call.get("weight_path", str)):
        return name
    if not (tag := _VIT_WEIGHTS.get((name, weights.rpartition("/")[2]))):
        call.refuse("weight_path", "timm has no name for these weights. Set it to None")
    return f"{name}.{tag}"
