"""Fields that change what should be learnt from a record. Each is honoured or refused."""

from typing import Any

from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.records.fields import Fields, structured
from modelyard.tasks.vlm.records.layouts import REJECTED, is_whole
from modelyard.tasks.vlm.records.record import Message, Purpose
from modelyard.text import folded

TURN_WEIGHTS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training"),
)
_RECORD_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_UNSUPPORTED = {
    "positive_messages": "examples for an embedding or ranking model",
    "negative_messages": "examples for an embedding or ranking model",
    "completions": "several completions or steps",
}
_UNSUPPORTED_IN_PAIRS = (
    *("margin", "rejected_images", "rejected_videos", "rejected_audios", "rejected_tools"),
)
_LABELS = ("label", "kto_tag")
_FLAGS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}


class UnwantedRecord(SampleError):
    """A sound record that its owner marked as a bad example."""


def _flag(value: Any) -> int | None:
    return _FLAGS.get(str(value).strip().lower())


def is_learnt(message: dict[str, Any]) -> bool:
    """Whether none of a message's weights is 0."""
    if message.get("train_detail"):
        raise SampleError("train_detail is not supported: a turn is learnt whole or not at all")
    weights = {name: message[name] for name in TURN_WEIGHTS if message.get(name) is not None}
    if message.get("masked") is True or 0 in map(_flag, weights.values()):
        return False
    for name, value in weights.items():
        if _flag(value) is None:
            raise SampleError(f"{name} is {value!r:.40}, but only 0, 1, false and true are read")
    return True


def require_no_pair(fields: Fields) -> None:
    """For the stages that learn text. Whole `messages` beside a pair stand by themselves."""
    rejected = fields.peek("rejected", REJECTED)
    if not rejected or not isinstance(rejected, str | list | dict):
        return
    chosen = fields.find("chosen", ["chosen"])
    own = any(map(fields.spelled, ("messages", "output", "text")))
    told = fields.find("messages", ()) + fields.find("response", ())
    if (chosen and own) or "chosen" in map(folded, told):
        return
    fix = "columns.rejected=null"
    if chosen:
        whole = is_whole(fields.row[chosen[0]])
        fix = f"columns.{'messages' if whole else 'response'}={chosen[0]}"
    raise InputError(
        "it ranks two replies. Set task.stage=dpo to learn from such pairs, or "
        f"{fields.key(fix)} to learn the better reply alone"
    )


def require_plain(fields: Fields, purpose: Purpose, turns: list[Message]) -> None:
    """Look through the fields that the layout left unused."""
    unused = fields.unused()
    if "objects" in unused and any(
        mark in turn.content for turn in turns for mark in ("<bbox>", "<ref-object>")
    ):
        raise SampleError(
            "objects are not put in the place of <bbox> and <ref-object>. Write the names and "
            "boxes into the text, in the form that the model uses"
        )
    if purpose == "predict":
        return
    for name in unused:
        if name in _UNSUPPORTED and isinstance(structured(fields.row[name]), list):
            raise SampleError(f"{name} holds {_UNSUPPORTED[name]}, which are not supported")
        if purpose == "rm" and name in _UNSUPPORTED_IN_PAIRS and fields.row[name]:
            raise SampleError(f"{name} is not supported. Remove it")
    for name in fields.find("weight", _RECORD_WEIGHTS):
        _require_weight_of_one(fields, name)


def _require_weight_of_one(fields: Fields, name: str) -> None:
    try:
        weight = float(fields.row[name])
    except (ValueError, TypeError, OverflowError):
        return  # such as "2 kg"
    fields.use(name)
    fix = f"To leave it unread, set {fields.key('columns.weight')}=null"
    if weight == 0:
        raise UnwantedRecord(f"{name} is 0. {fix}")
    if weight != 1:
        raise InputError(f"{name} is {weight:g}, but a record's weight must be 0 or 1. {fix}")


def take_label(fields: Fields) -> bool:
    """Whether the record marks its reply as good."""
    names = fields.find("label", _LABELS)
    if not names:
        raise SampleError(
            "no field says whether its reply is good, as the stage kto needs. Name one that holds "
            f"true or false in {fields.key('columns.label')}"
        )
    value = fields.use(names[0])
    if _flag(value) is None:
        raise SampleError(f"{names[0]} is {value!r:.40}, but only 0, 1, false and true are read")
    return bool(_flag(value))


def require_wanted(fields: Fields) -> None:
    """Unpaired preferences. A label of 0 or 1 is more often a class, except beside `completion`."""
    for name in fields.find("label", (*_LABELS, "loss")):
        value = fields.row[name]
        numbers_count = (
            "label" in fields.columns or name == "kto_tag" or fields.spelled("completion")
        )
        if _flag(value) is not None and (numbers_count or str(value).strip().isalpha()):
            fields.use(name)
            if not _flag(value):
                raise UnwantedRecord(
                    f"{name} is false, which marks a reply as bad. To learn from that, set "
                    "task.stage=kto. To learn the reply all the same, set "
                    f"{fields.key('columns.label')}=null"
                )
