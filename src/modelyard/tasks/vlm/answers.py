"""Generated answers, scored against the records' own."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from modelyard.console import log
from modelyard.errors import import_extra
from modelyard.metrics.intervals import wilson
from modelyard.metrics.metric import Means, Metric
from modelyard.runs.schema import Result
from modelyard.tasks.vlm.config import AnswerMetric
from modelyard.tasks.vlm.records.views import Records
from modelyard.tasks.vlm.text.templates import without_thoughts

Share = tuple[float, float]
"""What one answer adds to a metric's numerator and to its denominator."""

_KEPT = 256  # answers that the report can choose from
_TOLERANCE = 0.05
_ANLS_LIMIT = 0.5
_WITHOUT_SPACES = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_CODE_BLOCK = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def _plain(text: str) -> str:
    return without_thoughts(text).strip().removesuffix(".").casefold()


def _number(text: str) -> float | None:
    try:
        number = float(text.removesuffix("%").replace(",", ""))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_exact(answer: str, truth: str) -> bool:
    """Whether they are equal, ignoring case, thoughts, outer whitespace and a final full stop."""
    return _plain(answer) == _plain(truth)


def is_near(answer: str, truth: str) -> bool:
    """ChartQA's relaxed match: a number within 5% of the true one, or else an exact match."""
    given, true = _number(_plain(answer)), _number(_plain(truth))
    if given is None or true is None:
        return is_exact(answer, truth)
    return abs(given - true) <= _TOLERANCE * abs(true)


def _text(text: str) -> str:
    """Without thoughts, and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", without_thoughts(text)).split())


def _distances() -> Any:
    return import_extra("rapidfuzz.distance", "vlm", "This answer metric")


def _anls(answer: str, truth: str) -> Share:
    distance = _distances().Levenshtein.normalized_distance
    far = distance(_text(answer).lower(), _text(truth).lower())
    return 1 - far if far < _ANLS_LIMIT else 0, 1


def _edits(answer: Sequence[str], truth: Sequence[str]) -> Share:
    return _distances().Levenshtein.distance(answer, truth), len(truth)


def _words(text: str) -> list[str]:
    """In lower case and without punctuation. In Chinese and Japanese, each character is one."""
    plain = (c if unicodedata.category(c)[0] in "LMN" else " " for c in _text(text).lower())
    return _WITHOUT_SPACES.sub(r" \g<0> ", "".join(plain)).split()


def _rouge_l(answer: str, truth: str) -> Share:
    given, true = _words(answer), _words(truth)
    return 2 * _distances().LCSseq.similarity(given, true) / (len(given) + len(true) or 1), 1


def _json(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or list that a text is, in a Markdown code block or not."""
    text = without_thoughts(text).strip()
    fenced = _CODE_BLOCK.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _fields(value: Any, path: tuple[Any, ...] = ()) -> set[tuple[Any, ...]]:
    """Each innermost value with its path. 1 equals 1.0, but neither true nor "1"."""
    if not isinstance(value, dict | list):
        return {(path, value, isinstance(value, bool))}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    inner = {field for key, each in items for field in _fields(each, (*path, key))}
    return inner or {(path, type(value))}


def _json_fields(answer: str, truth: str) -> Share:
    """The F1 of the fields. A record whose truth is no JSON does not count."""
    given, true = _json(answer), _json(truth)
    if true is None:
        return 0, 0
    found, wanted = set() if given is None else _fields(given), _fields(true)
    return 2 * len(found & wanted) / (len(found) + len(wanted)), 1


def warn_without_json(truths: Iterable[str]) -> None:
    if all(_json(truth) is None for truth in truths):
        log.warning(
            "json_fields will not be reported, since no right answer is a JSON object or list. "
            "Check the validation records, or remove it from task.answers.metrics."
        )


_METRICS: dict[AnswerMetric, Callable[[str, str], Share]] = {
    "relaxed_accuracy": lambda answer, truth: (is_near(answer, truth), 1),
    "exact_match": lambda answer, truth: (is_exact(answer, truth), 1),
    "anls": _anls,
    "cer": lambda answer, truth: _edits(_text(answer), _text(truth)),
    "wer": lambda answer, truth: _edits(_text(answer).split(), _text(truth).split()),
    "rouge_l": _rouge_l,
    "valid_json": lambda answer, _: (_json(answer) is not None, 1),
    "json_fields": _json_fields,
}
_RIGHT_OR_WRONG = ("relaxed_accuracy", "exact_match", "valid_json")


def score(metric: AnswerMetric, answer: str, truths: Sequence[str]) -> Share:
    """Against the one of several right answers that gives the best score."""
    best = min if metric in ("cer", "wer") else max
    return best((_METRICS[metric](answer, truth) for truth in truths), key=_ratio)


def _ratio(share: Share) -> float:
    return share[0] / (share[1] or 1)


def closest(answer: str, truths: Sequence[str]) -> str:
    """The one of several right answers to show. It is the first, unless another matches."""
    return max(truths, key=lambda truth: (is_exact(answer, truth), is_near(answer, truth)))


class Answers(Metric):
    """The scores of generated answers, and the answers themselves."""

    def __init__(
        self,
        answered: Iterable[tuple[int, str, Sequence[str]]],
        metrics: Sequence[AnswerMetric],
        keep_all: bool = False,
    ) -> None:
        """Takes each record's number, the answer and the right answers."""
        self._limit, self._means = None if keep_all else _KEPT, Means({})
        self._kept: list[tuple[int, str, str]] = []
        for index, answer, truths in answered:
            self._means.merge(Means({name: score(name, answer, truths) for name in metrics}))
            self._kept.append((index, answer, closest(answer, truths)))

    def merge(self, other: Self) -> None:
        self._kept = sorted(self._kept + other._kept)[: self._limit]
        self._means.merge(other._means)

    def values(self) -> dict[str, float]:
        values = self._means.values()
        for name in [name for name in values if name in _RIGHT_OR_WRONG]:
            _, low, high = wilson(values[name], self._means.pairs[name][1])
            values |= {f"{name}_low": low, f"{name}_high": high}
        return values

    def details(self) -> dict[str, Any]:
        return {"answers": [list(each) for each in sorted(self._kept)[: self._limit]]}


def answer_rows(
    result: Result, records: Records, metrics: Sequence[AnswerMetric]
) -> Iterator[dict[str, Any]]:
    """Each answer beside its question, with its own scores."""
    for index, answer, truth in result["details"]["answers"]:
        record = records[index]
        question = next(turn for turn in reversed(record.messages) if turn.role != "assistant")
        media = (each for given in record.media().values() for each in given)
        shares = {name: score(name, answer, [truth, *record.answers]) for name in metrics}
        yield {
            "input": record.label,
            "media": [(each[0] if isinstance(each, tuple) else each).path for each in media],
            "question": question.content,
            "answer": answer,
            "truth": truth,
            **{name: _ratio(share) if share[1] else "" for name, share in shares.items()},
        }
