"""A DeepPrivacy2 config's `generator` section: the StyleGAN U-Net, or TriA-GAN's."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from modelyard.dialects.deepprivacy2.calls import made, renamed
from modelyard.dialects.source_config import SourceConfig

KINDS = ("StyleGANUnet", "TriaGAN")
_WIDTHS = {
    "cnum": ("width", PositiveInt),
    "max_cnum_mul": ("max_multiplier", PositiveInt),
    "min_fmap_resolution": ("min_size", PositiveInt),
    "input_cse": ("embedding", bool),
}
_BOTH = {
    "n_middle_blocks": ("middle_blocks", int),
    "z_channels": ("z_size", PositiveInt),
    "w_dim": ("w_size", PositiveInt),
}
_STYLEGAN = {"mask_output": ("mask_output", bool), "scale_grad": ("scale_grad", bool)}
_TRIAGAN = {
    "num_resnet_blocks": ("blocks", PositiveInt),
    "layer_scale": ("layer_scale", bool),
    "use_noise": ("noise", bool),
    "use_maskrcnn_mask": ("outline", bool),
    "input_joint": ("limbs", bool),
}


def translate(file: SourceConfig) -> dict[str, Any]:
    """The section `task.generator`."""
    if not (kind := made(file, "generator", *KINDS)):
        return {}
    indices = file.get("generator.input_keypoint_indices", list[int], [])
    wanted = file.get("generator.input_keypoints", bool, False)
    if wanted and not indices:
        file.error("generator.input_keypoint_indices", "name the keypoints to condition on.")
    section = renamed(file, "generator", _BOTH)
    section |= {"keypoints": indices if wanted else [], "round_keypoints": True}
    if kind == "TriaGAN":
        return section | _triagan(file)
    network = stylegan_network(file, "generator", "fix_errors")
    return section | network | renamed(file, "generator", _STYLEGAN)


def stylegan_network(file: SourceConfig, key: str, fixed: str) -> dict[str, Any]:
    """What StyleGAN's generator and discriminator share. `fixed` turns the legacy skips off."""
    _check_input(file, key)
    return renamed(file, key, _WIDTHS) | {
        "clamp": file.get(f"{key}.conv_clamp", PositiveFloat),
        "legacy_skips": not file.get(f"{key}.{fixed}", bool, False),
    }


def _check_input(file: SourceConfig, key: str) -> None:
    file.only(f"{key}.imsize", (file.peek("data.imsize"),), "it differs from data.imsize")
    file.only(f"{key}.im_channels", (3,), "images are RGB")
    file.ignored("it is taken from the data", f"{key}.cse_nc", f"{key}.n_keypoints")


def _triagan(file: SourceConfig) -> dict[str, Any]:
    _check_input(file, "generator")
    for key in ("generator.norm_enc", "generator.norm_dec"):
        file.only(key, (True,), "every block is normalised")
    if made(file, "generator.style_net", "SG2StyleNet"):
        for theirs, key in (("z_dim", "generator.z_channels"), ("w_dim", "generator.w_dim")):
            file.only(f"generator.style_net.{theirs}", (file.peek(key),), f"it differs from {key}")
    file.ignored("old tensor names are recognised when a checkpoint is read", "ckpt_mapper")
    defaults = {"type": "triagan", "layer_scale": False}
    return defaults | renamed(file, "generator", _TRIAGAN) | _levels(file)


def _levels(file: SourceConfig) -> dict[str, Any]:
    """`dim_mults` lists every level. Ours follow from the image's size and the widest level."""
    multipliers = file.get("generator.dim_mults", list[PositiveInt]) or [1]
    first, widest = multipliers[0], max(multipliers) // multipliers[0]
    if multipliers != [first * min(2**level, widest) for level in range(len(multipliers))]:
        file.refuse("generator.dim_mults", "widths must double until they reach their largest")
    section = {"width": file.get("generator.dim", PositiveInt, 64) * first}
    if size := file.validated("data.imsize", tuple[PositiveInt, PositiveInt]):
        section["min_size"] = max(size) >> (len(multipliers) - 1)
        if not section["min_size"]:
            file.error("generator.dim_mults", "it has more levels than data.imsize can be halved.")
    else:
        file.note("without data.imsize, the number of levels follows from the crops' size")
    return section | {"max_multiplier": widest}
