"""The model that the tasks of a Model Garden experiment share."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from modelyard.dialects.garden.shared import EFFICIENTNETS, initial_weights
from modelyard.dialects.keys import Amount, Keys, Positive, agreed, given
from modelyard.optim.config import Share
from modelyard.vision.config import Probability

_Depth = Literal[10, 18, 26, 34, 50, 101, 152, 200, 270, 350, 420]
_Modules = Literal["all", "backbone_projection", "backbone"]


def read_trunk(task: Keys, routines: Sequence[Keys], simclr: bool) -> dict[str, Any]:
    """The shared keys of the native `task`. `routines` are the routines' task configs."""
    file, model = task.file, task / "model"
    size = read_size([model, *(routine / "model" for routine in routines)])
    crops = [routine.key("validation_data.parser.test_crop") for routine in routines]
    cropped = agreed(file, crops, bool, True) and size > 32
    if task in routines:
        decay = agreed(
            file, [task.key("loss.l2_weight_decay"), model.key("l2_weight_decay")], Amount
        )
    else:
        decay = model.get("l2_weight_decay", Amount)
        for routine in routines:
            routine.ignored("task.model.l2_weight_decay is the one term", "loss.l2_weight_decay")
    backbone = read_backbone([model], momentum=0.9, epsilon=1e-5)
    return given(
        model=backbone | {"pretrained": False, "mean": [0, 0, 0], "std": [1, 1, 1]},
        tune="full" if model.get("backbone_trainable", bool, True) else "head",
        solve_head=False,
        freeze_batchnorm=False,
        image_size=size,
        eval_crop=0.875 if cropped else "whole",
        l2=l2_term(decay),
        projection=_projection(model / "projection_head") if simclr else None,
    )


def l2_term(decay: float | None) -> dict[str, Any] | None:
    """The native `l2` for `l2_weight_decay`, which multiplies half the sum of squares."""
    return {"weight": decay / 2, "depthwise": False} if decay else None


def read_size(models: Sequence[Keys]) -> int:
    keys = [each.key("input_size") for each in models]
    shape: list[int] = agreed(models[0].file, keys, list[int], [224, 224, 3])
    if shape != [shape[0], shape[0], 3]:
        models[0].refuse("input_size", "images are square, with 3 channels, as in [224, 224, 3].")
    return shape[0]


def read_start(task: Keys, usual_modules: str) -> tuple[str | None, str | None]:
    """The initial weights, and which of their modules are taken."""
    holders = [task, task / "model"]
    paths = [initial_weights(each, "init_checkpoint") for each in holders]
    keys = [each.key("init_checkpoint_modules") for each in holders]
    if not any(paths):
        task.file.ignored("there is no init_checkpoint", *keys)
        return None, None
    if all(paths) and paths[0] != paths[1]:
        task.error("init_checkpoint", "task.model.init_checkpoint names another. Keep one.")
    return paths[0] or paths[1], agreed(task.file, keys, _Modules, usual_modules)


def read_backbone(models: Sequence[Keys], momentum: float, epsilon: float) -> dict[str, Any]:
    """The one backbone that these sections describe. The numbers are BatchNorm's defaults."""
    written = [each for each in models if each.peek("backbone") or each.peek("norm_activation")]
    first, *others = [_backbone(each, momentum, epsilon) for each in written or models[:1]]
    for model, other in zip(written[1:], others, strict=True):
        if other != first:
            model.error("backbone", f"all tasks share a model, and {written[0].path} has another.")
    return first


def _backbone(model: Keys, momentum: float, epsilon: float) -> dict[str, Any]:
    choice, norm = model / "backbone", model / "norm_activation"
    options: dict[str, Any] = {"variant": "vision", "drop_rate": 0}
    if choice.one_of(("resnet", "efficientnet"), "resnet") == "efficientnet":
        keys = choice / "efficientnet"
        name = f"efficientnet-{keys.get('model_id', str, 'b0')}"
        if name not in EFFICIENTNETS:
            keys.error("model_id", "expected b0 to b8, or l2.")
    else:
        keys = choice / "resnet"
        name = f"resnet{keys.get('model_id', _Depth, 50)}"
        for key, value in {"depth_multiplier": 1.0, "bn_trainable": True}.items():
            keys.only(key, value, "this ResNet is not built. task.model.name takes timm's.")
        keys.ignored("depth_multiplier is 1", "scale_stem")
        changes = {
            "deep_stem": keys.get("stem_type", Literal["v0", "v1"]) == "v1",
            "pooled_shortcut": keys.get("resnetd_shortcut", bool),
            "stem_convolution": keys.get("replace_stem_max_pool", bool),
        }
        options |= {option: True for option, chosen in changes.items() if chosen}
    options |= {
        "se_ratio": keys.get("se_ratio", Probability, 0),
        "bn_momentum": round(1 - norm.get("norm_momentum", Share, momentum), 12),
        "bn_eps": norm.get("norm_epsilon", Positive, epsilon),
        "activation": norm.get("activation", str, "relu"),
        "drop_path_rate": keys.get("stochastic_depth_drop_rate", Share, 0),
    }
    # These options would mean nothing to a backbone that an override puts in its place.
    if not str(model.peek("name") or "garden/").startswith("garden/"):
        model.file.note("task.model.name replaces the file's backbone and norm_activation.")
        options = {}
    elif model.peek("name") == "garden/vgg16":  # which has one variant
        del options["variant"], options["se_ratio"]
    return {"name": f"garden/{name}", "options": options}


def _projection(head: Keys) -> dict[str, Any]:
    layers = head.get("num_proj_layers", NonNegativeInt, 3)
    read_layer = head.get("ft_proj_idx", NonNegativeInt, min(1, layers))
    if read_layer > layers:
        head.error("ft_proj_idx", f"expected at most num_proj_layers, {layers}.")
    size = head.get("proj_output_dim", PositiveInt, 128)
    return {"layers": layers, "size": size, "read_layer": read_layer}
