"""Resolves `task.audit`, `task.calibrate` and `task.unknown`, and refuses what cannot be done."""

from collections.abc import Sequence
from typing import Any

from modelyard.console import log
from modelyard.data.dataset.load import Splits
from modelyard.engine.config import Config
from modelyard.errors import InputError, listing
from modelyard.tasks.image.config import is_pretrained

_USUAL_RATE = 0.05
_FEWEST_REFERENCES, _FEWEST_TO_CALIBRATE = 20, 50
_LEAKS = {
    "audit": "names training images",
    "calibrate": "fits the weights to the validation images without noise",
    "unknown": "stores the features of training images",
}


def resolve_trust(config: Config[Any], data: Sequence[Splits]) -> Config[Any]:
    """`data` is that of each head that classifies. `task.head` is resolved already."""
    task = config.task
    asked = [key for key in _LEAKS if getattr(task, key) not in ("auto", False)]
    off = {f"task.{key}": False for key in _LEAKS}
    if not data and asked:
        raise InputError(
            f"task.{asked[0]} is for heads that give each image one class, and there is none."
        )
    if config.privacy and asked:
        lines = [f"task.{key} {_LEAKS[key]}" for key in asked]
        raise InputError(f"a private run cannot do as asked. Remove these:{listing(lines)}")
    if config.privacy and data and "auto" in (task.audit, task.unknown):
        log.info(
            f"privacy: there is no audit, which {_LEAKS['audit']}, and no test for unknown images, "
            f"which {_LEAKS['unknown']}."
        )
    if config.privacy or not data:
        return config.fill(off)

    if task.audit is True and not is_pretrained(config):
        raise InputError("task.audit needs a pretrained backbone. Use `modelyard audit DATA`.")
    if task.audit is True and config.init_from:
        log.warning("If init_from was fine-tuned on these labels, the audit misses wrong ones.")
    is_validated = task.head != "logistic"
    held_out = min(len(each.sets.get("val", ())) for each in data)
    if task.calibrate is False and is_validated:
        raise InputError("A cross-validated head is always calibrated. Set task.head=logistic.")
    if task.calibrate is True and not (is_validated or held_out):
        raise InputError("task.calibrate needs validation data. Give task.data.val.")
    # Such a run is to report the held-out loss that Keras would.
    has_own_loss = task.l2 or getattr(task, "smooth_eval_loss", False)
    enough = min(len(each.sets["train"]) for each in data) >= _FEWEST_REFERENCES
    if task.unknown not in ("auto", False) and not enough:
        raise InputError(f"task.unknown needs {_FEWEST_REFERENCES} training images. Remove it.")
    if task.unknown is True:
        config = config.replace(task=task.replace(unknown=_USUAL_RATE))
    return config.fill(
        {
            "task.audit": is_validated,
            "task.calibrate": is_validated
            or (held_out >= _FEWEST_TO_CALIBRATE and not has_own_loss),
            "task.unknown": _USUAL_RATE if enough else False,
        }
    )
