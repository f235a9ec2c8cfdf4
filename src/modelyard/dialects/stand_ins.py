"""What a DeepPrivacy2 config gets for `tops`, `dp2` and `torch`: calls are recorded, not made."""

from collections.abc import Callable, Mapping
from typing import Any

from modelyard.errors import InputError

TARGET, ARGUMENTS = "_target_", "_args_"
PACKAGES = ("tops", "dp2")

METRICS = {
    "compute_metrics_iteratively": ("fid", "lpips", "lpips_diversity"),
    "compute_fid_clip": ("fid_clip",),
    "calculate_ppl": ("ppl",),
}
_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_KEYPOINTS = ("nose", *(f"{side}_{joint}" for joint in _JOINTS for side in ("left", "right")))
# By their last part, since dp2 offers many under several paths.
_KNOWN = {
    *METRICS,
    *("StyleGANUnet", "SG2Discriminator", "StyleGAN2Loss"),
    *("TriaGAN", "SG2StyleNet", "ProjectedDiscriminator", "ProjectedGANLoss", "blur"),
    *("_make_efficientnet", "_make_resnet50", "_make_resnet50_clip", "_make_resnet50_cse"),
    *("_make_vit_timm", "OpenCLIPViT", "InsertJointMap", "get_fdf_flipmap"),
    *("GaussianBlurGenerator", "MaskOutGenerator", "PixelationGenerator"),
    *("FDFDataset", "FDF256Dataset", "get_coco_flipmap"),
    *("get_dataloader", "get_dataloader_fdh_wds", "get_dataloader_fdf_wds"),
    *("Normalize", "Resize", "ToFloat", "CreateCondition", "CreateEmbedding"),
    "RandomHorizontalFlip",
    *("Anonymizer", "FaceDetector", "CSEPersonDetector", "CSeMaskFaceDetector"),
    "MaskRCNNVitPose",
}
_MODULES = {
    *("config", "anonymizer", "detection", "generator", "discriminator", "loss", "metrics"),
    *("data", "datasets", "transforms", "utils", "build", "fdf", "fdh", "fdf128_wds"),
    *("stylegan_unet", "dummy_generators", "sg2_discriminator", "sg2_loss"),
    *("triagan", "base", "projected_gan", "projected_gan_loss"),
    *("feature_nets", "vit", "vit_openclip"),
    *("face_detector", "person_detector", "cse_mask_face_detector"),
    *("models", "vit_pose_maskrcnn"),
    *("torch_metrics", "fid_clip", "ppl"),
}


class Editable(dict[str, Any]):
    """A section that statements edit, as in `train.batch_size = 64`. What is put in is copied."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.update(values)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"there is no key {key}, only {', '.join(self)}")
        return self[key]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, editable(value))

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    __setattr__ = __setitem__
    __delattr__ = dict.__delitem__  # type: ignore[assignment]


def editable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Editable(value)
    return list(map(editable, value)) if isinstance(value, list | tuple) else value


def lazy_call(target: Any) -> Callable[..., Editable]:
    return lambda *args, **named: Editable(
        {TARGET: target} | ({ARGUMENTS: args} if args else {}) | named
    )


class StandIn:
    """A module, class or function, by its dotted name."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return self._path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "LazyCall":
            return lazy_call
        if name == "get_coco_keypoints":
            return lambda: list(_KEYPOINTS)
        if not self._path.startswith("torch") and name not in _KNOWN | _MODULES:
            raise InputError(f"{self._path}.{name} is refused: modelyard has nothing in its place")
        return StandIn(f"{self._path}.{name}")

    def __call__(self, *args: Any, **named: Any) -> dict[str, Any]:
        """A metric's function gives its metrics' names, each with the call's arguments."""
        if names := METRICS.get(self._path.rpartition(".")[2]):
            return dict.fromkeys(names, named)
        return lazy_call(self)(*args, **named)


def name_of(call: Any) -> str | None:
    """What a recorded call would make, without its module; a file's own function by its name."""
    if not isinstance(call, Mapping) or TARGET not in call:
        return None
    return getattr(call[TARGET], "__name__", str(call[TARGET])).rpartition(".")[2]


def instantiate(value: Any) -> Any:
    """Make the recorded calls, innermost first. Those of stand-ins come out as they went in."""
    if isinstance(value, list):
        return list(map(instantiate, value))
    if not isinstance(value, Mapping):
        return value
    named = {key: instantiate(item) for key, item in value.items()}
    if TARGET not in named:
        return named
    return named.pop(TARGET)(*named.pop(ARGUMENTS, ()), **named)
