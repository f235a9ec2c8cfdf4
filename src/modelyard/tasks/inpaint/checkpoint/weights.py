"""A DeepPrivacy2 checkpoint as weights with a card. The file stores no settings."""

import hashlib
import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from modelyard.console import log
from modelyard.data.sources.locate import locate
from modelyard.errors import InputError, listing
from modelyard.runs.weights import Weights
from modelyard.tasks.inpaint.checkpoint.config import NO_HINTS, PUBLISHED, CheckpointConfig
from modelyard.tasks.inpaint.checkpoint.file import CENTRES, MEAN, read_tensors
from modelyard.tasks.inpaint.config import InpaintConfig
from modelyard.tasks.inpaint.data.tables import read_embed_map
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.networks import Gan, InpaintCard

_EMBEDDING = 16  # the width of DensePose's surface embedding
_COARSEST = {"bodies": (9, 5), "faces": (8, 8)}  # in every published generator


def read_checkpoint(path: Path, given: Mapping[str, CheckpointConfig], advice: str) -> Weights:
    """`given` has the settings for each subject that it may paint, the likeliest first.

    `advice` says how to set what was assumed. `{subject}` in it is filled in.
    """
    tensors = read_tensors(path)
    card = card_for(path, tensors, _md5(path), given, advice)
    if card["embed_map"]:
        tensors["embed_map"] = torch.zeros(card["embed_map"])
    return Weights(dict(card), tensors)


def read_described(path: Path, task: InpaintConfig | None) -> Weights:
    """The checkpoint, with its settings and its surface embedding from a training config."""
    given = dict.fromkeys(_COARSEST, CheckpointConfig())
    if task:
        network = {key: getattr(task.generator, key) for key in (*NO_HINTS, "legacy_skips")}
        size = None if task.image_size == "auto" else task.image_size
        settings = CheckpointConfig(size=size, clamp=task.generator.clamp or 0, **network)
        is_square = size is not None and size[0] == size[1]
        guess = "faces" if is_square else "bodies"
        given = {guess if task.subject == "auto" else task.subject: settings}
    advice = "Set task.image_size." if task else "Give its training config with --config."
    weights = read_checkpoint(path, given, advice)
    if task and task.data.embed_map and weights.card["embed_map"]:
        table = weights.tensors["embed_map"] = read_embed_map(Path(locate(task.data.embed_map)))
        weights.card["embed_map"] = list(table.shape)
    return weights


def read_for_training(path: Path, generator: GeneratorConfig) -> Weights:
    """The tensors alone, for a generator that a config describes."""
    tensors, published = read_tensors(path), PUBLISHED.get(_md5(path))
    if published and (legacy := published.settings["legacy_skips"]) != generator.legacy_skips:
        raise InputError(
            f"init_from: {path} was trained with other skip connections. "
            f"Set task.generator.legacy_skips={str(legacy).lower()}."
        )
    if not published and generator.type == "stylegan":
        log.warning(
            f"init_from: {path} has the checksum of no published file. Assumed: it was trained "
            f"with fix_errors={not generator.legacy_skips}, as task.generator.legacy_skips says."
        )
    return Weights({}, tensors)


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def card_for(
    path: Path,
    tensors: Mapping[str, Tensor],
    digest: str,
    given: Mapping[str, CheckpointConfig],
    advice: str,
) -> InpaintCard:
    """Each setting is from the shapes, else from the MD5 `digest`, else given, else assumed."""
    shapes = {name.removeprefix("generator."): tuple(t.shape) for name, t in tensors.items()}
    try:
        network, levels, inputs = _architecture(shapes)
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} holds neither DeepPrivacy2's StyleGAN U-Net nor TriA-GAN's generator. "
            "The first DeepPrivacy's generator is not supported."
        ) from error
    is_triagan = network["type"] == "triagan"
    certain: dict[str, Any] = {"legacy_skips": False, "clamp": 0} if is_triagan else {}
    if size := shapes.get(f"decoder.{levels - 1}.0.first.noise"):
        certain["size"] = size
    assumed: dict[str, Any] = {}
    if published := PUBLISHED.get(digest):
        log.info(f"{path} is DeepPrivacy2's published generator of configs/{published.config}.")
        subject: str = published.subject
        certain = published.settings | certain
    else:
        subject = assumed["subject"] = _likely_subject(network, inputs, size, given)
    told = given.get(subject, CheckpointConfig()).model_dump(exclude_none=True)
    if wrong := {key: certain[key] for key in told if certain.get(key, told[key]) != told[key]}:
        log.warning(f"{path} is not what the config describes. It is used with {_text(wrong)}.")
    known = told | certain
    usual = _usual(subject, levels, known) | _hints(path, is_triagan, inputs, known)
    assumed |= {key: value for key, value in usual.items() if key not in known}
    if [name for name, each in given.items() if each != CheckpointConfig()] == [subject]:
        assumed.pop("subject", None)
    if assumed.keys() - {"crop"}:
        log.warning(
            f"{path} has the checksum of no published file, and stores no settings. Assumed: "
            f"{_text(assumed)}.\nIf that is wrong, people are still hidden, but badly painted. "
            + advice.format(subject=subject)
        )
    card = _card(network, levels, subject, usual | known)
    _require_fit(path, card, shapes)
    return card


def _architecture(shapes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, Any], int, int]:
    """The settings that the shapes tell, the number of levels, and the channels of the hints."""

    def count(prefix: str) -> int:
        inside = (name.removeprefix(prefix) for name in shapes if name.startswith(prefix))
        return len({name.partition(".")[0] for name in inside})

    width, inputs, kernel, _ = shapes["stem.weight"]
    w_size, z_size = shapes["mapping.first.weight"]
    widest = max(shape[0] for name, shape in shapes.items() if name.endswith("skip.weight"))
    network: dict[str, Any] = {"type": "stylegan", "width": width, "z_size": z_size}
    network |= {"w_size": w_size, "max_multiplier": max(widest // width, 1)}
    network["middle_blocks"] = count("middle.")
    if kernel == 1:
        return network, count("encoder."), inputs - 4
    network |= {"type": "triagan", "blocks": count("encoder.0.")}
    network["layer_scale"] = "encoder.0.0.layer_scale" in shapes
    network["noise"] = "decoder.0.0.first.noise" in shapes
    return network, count("encoder."), inputs - 5


def _likely_subject(
    network: Mapping[str, Any], inputs: int, size: tuple[int, ...] | None, given: Mapping[str, Any]
) -> str:
    """The 256-pixel face generator has the very shapes of the plain one for bodies."""
    if size:
        return "faces" if size[0] == size[1] else "bodies"
    if (network["width"], network["max_multiplier"], inputs) == (128, 4, 0):
        return "faces"
    return "bodies" if inputs > _EMBEDDING else next(iter(given), "bodies")


def _usual(subject: str, levels: int, known: Mapping[str, Any]) -> dict[str, Any]:
    size = known.get("size") or tuple(side << (levels - 1) for side in _COARSEST[subject])
    crop = "fdh" if subject == "bodies" else "fdf128" if size[0] == 128 else "fdf256"
    return {"size": size, "crop": crop, "legacy_skips": False, "clamp": 256}


def _hints(path: Path, is_triagan: bool, inputs: int, known: Mapping[str, Any]) -> dict[str, Any]:
    """The likeliest meaning of the input channels that follow the image and its mask."""
    either, no = (True, False), (False,)
    choices: dict[str, tuple[Any, ...]] = {
        "embedding": no if is_triagan else either,
        "keypoints": tuple(tuple(range(count)) for count in (17, 0, 3, 7)),
        "limbs": either if is_triagan else no,
        "outline": either if is_triagan else no,
    }
    choices |= {key: (known[key],) for key in choices if key in known}
    for embedding, keypoints, limbs, outline in product(*choices.values()):
        if (_EMBEDDING + 1) * embedding + len(keypoints) + 6 * limbs + 2 * outline == inputs:
            found = zip(choices, (embedding, keypoints, limbs, outline), strict=True)
            return {key: value for key, value in found if value}
    told = _text({key: known[key] for key in choices if key in known})
    raise InputError(
        f"{path} takes {inputs} channels besides the image and its mask, which "
        f"{f'does not fit {told}' if told else 'no usual generator does'}. Give the config that "
        "it was trained with."
    )


def _card(
    network: Mapping[str, Any], levels: int, subject: str, settings: Mapping[str, Any]
) -> InpaintCard:
    size, hints = settings["size"], {key: settings.get(key, no) for key, no in NO_HINTS.items()}
    generator = GeneratorConfig(
        **network,
        **hints,
        min_size=max(max(size) >> (levels - 1), 1),
        clamp=settings["clamp"] or None,
        legacy_skips=settings["legacy_skips"],
        round_keypoints=True,
    )
    card = {
        "task": "anonymize",
        "size": list(size),
        "subject": subject,
        "boxes": subject == "faces",
        "crop": settings["crop"],
        "embed_map": [1, _EMBEDDING] if generator.embedding else None,  # No file holds the table.
        "stored_condition": False,
        "generator": generator.model_dump(mode="json"),
        "discriminator": {},
    }
    return cast(InpaintCard, card)


def _require_fit(path: Path, card: InpaintCard, shapes: Mapping[str, tuple[int, ...]]) -> None:
    height, width = card["size"]
    try:
        with torch.device("meta"):
            generator = Gan(card, discriminator=False).generator
    except InputError as error:
        raise InputError(f"{path} cannot paint crops of {height}x{width}.") from error
    ours = {name: tuple(tensor.shape) for name, tensor in generator.state_dict().items()}
    ours[MEAN] = (generator.config.w_size,)
    if CENTRES in shapes:
        ours[CENTRES] = (*shapes[CENTRES][:1], generator.config.w_size)
    if differing := sorted({name for name, _ in ours.items() ^ shapes.items()}):
        raise InputError(
            f"{path} is not laid out as DeepPrivacy2's generators are, at {height}x{width}. These "
            f"tensors are missing, unknown or of another shape:{listing(differing, 6)}"
        )


def _text(settings: Mapping[str, Any]) -> str:
    written = (f"{key}={json.dumps(value)}".replace(" ", "") for key, value in settings.items())
    return ", ".join(written).replace('"', "")
