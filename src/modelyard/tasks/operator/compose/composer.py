"""Operator trees: checks an expression against its operators, and runs it on every input."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.config.document import Document
from modelyard.config.references import escape_all
from modelyard.console import log, progress
from modelyard.data.media.images import is_image
from modelyard.data.storage.walk import walk
from modelyard.engine.device.hardware import choose_device
from modelyard.errors import InputError, counted, listing
from modelyard.tasks.operator.compose.pipeline import ABSENT, Call, Leaf, Pipeline, is_embedding
from modelyard.tasks.operator.compose.tree import ParsedCall, Word, error_at, parse
from modelyard.tasks.operator.config import (
    PUBLISHED,
    PUBLISHED_REPOSITORY,
    ComposeJob,
    InputConfig,
    OperatorSourceConfig,
)
from modelyard.tasks.operator.model.trained import ModelCache, TrainedOperator
from modelyard.tasks.operator.modes import ADJECTIVES, GARMENTS, TEXT

DROPPED = "_"
Value = Leaf | str | None


def compose(
    expression: str,
    operators: Mapping[str, Any],
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """`modelyard.compose`: all results, or InputError if an input cannot be read."""
    job = job_of(expression, operators, **options)
    results = list(Composer(job, inputs).results())
    if errors := [result["error"] for result in results if "error" in result]:
        raise InputError("\n".join(dict.fromkeys(errors)))
    return results


def job_of(
    tree: str,
    operators: Mapping[str, Any],
    *,
    seed: int | Sequence[int] = 0,
    decoder: str | None = None,
    ip_adapter: str | None = None,
    **keys: Any,
) -> ComposeJob:
    """A job from the options of the commands, and from any of the job's own keys."""
    if ip_adapter and decoder in (None, "none"):
        raise InputError("an IP-Adapter needs the pipeline that it belongs to. Add --decoder.")
    job: dict[str, Any] = {"tree": tree, "operators": operators, "seeds": seed}
    if decoder:
        job["decoders"] = [] if decoder == "none" else [{"name": decoder, "ip_adapter": ip_adapter}]
    return Document.load(escape_all(_plain(job | keys))).build(ComposeJob)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def slot_named(word: str, operator: TrainedOperator) -> str | None:
    """Find a slot by its name, or by a letter for its position: a, b, c and so on."""
    letters = dict(zip("abcdefghijklmnopqrstuvwxyz", operator.slots, strict=False))
    return word if word in operator.slots else letters.get(word)


def listed(source: InputConfig) -> list[Leaf]:
    """A file, or a folder's images and embeddings."""
    root = Path(source.path or "")
    paths = [root]
    if root.is_dir():
        paths = [root / name for name in sorted(walk(root))]
        if source.suffixes:
            paths = [path for path in paths if path.name.lower().endswith(source.suffixes)]
        if others := [str(p) for p in paths if not (is_image(str(p)) or is_embedding(p))]:
            log.warning(f"Left out files that are not images or embeddings:{listing(others)}")
        wanted = source.contains or ("",)
        paths = [p for p in paths if str(p) not in others and any(w in p.stem for w in wanted)]
        if not paths:
            filtered = " that pass its filters" if source.suffixes or source.contains else ""
            raise InputError(f"{root} holds no images or embeddings{filtered}")
    elif not root.exists():
        raise InputError(f"there is no file or folder {root}")
    return [Leaf(str(path), path, source.caption) for path in paths]


class Composer:
    """Binds a parsed tree to its operators and inputs, and runs every combination of inputs."""

    def __init__(self, job: ComposeJob, values: Mapping[str, Any] | None = None) -> None:
        self.job, self._values, self._tree = job, dict(values or {}), parse(job.tree)
        self._models = ModelCache(choose_device(job.device))
        self._operators: dict[str, TrainedOperator] = {}
        self._choices: dict[tuple[str, bool], Sequence[Value]] = {}
        root = self._bind(self._tree, None)
        if unused := (job.inputs.keys() | self._values.keys()) - {w for w, _ in self._choices}:
            raise InputError(f"the tree does not use the input {', '.join(sorted(unused))}")
        if idle := job.operators.keys() - self._operators.keys():
            log.warning(f"the tree does not use the operator {', '.join(sorted(idle))}")
        if root.guidance is not None and job.guidance:
            raise InputError("the outermost guidance is given twice: in the tree, and beside it")
        self.pipeline = Pipeline(job, root.operator)

    def results(self) -> Iterator[dict[str, Any]]:
        """The results for all inputs. A word that occurs twice has one value in both places."""
        total = math.prod(map(len, self._choices.values()))
        with progress("composing", total, "trees") as advance:
            for values in itertools.product(*self._choices.values()):
                chosen = dict(zip(self._choices, values, strict=True))
                yield from self.pipeline.run(self._bind(self._tree, chosen))
                advance(1)

    def write(self) -> None:
        outcomes = [result.get("error") for result in self.results()]
        log.info(f"wrote {counted(outcomes.count(None), 'result')} to {self.job.to}")
        if errors := [*dict.fromkeys(filter(None, outcomes))]:
            raise InputError(f"these inputs cannot be read:{listing(errors, None)}")

    def _error(self, node: ParsedCall | Word, message: str) -> InputError:
        return error_at(self.job.tree, node.position, message)

    def _operator(self, call: ParsedCall) -> TrainedOperator:
        if call.name not in self._operators:
            new = self._models.open(
                call.name, self.job.operators.get(call.name) or self._published(call)
            )
            for name, other in self._operators.items():
                if other.encoder.identity != new.encoder.identity:
                    raise self._error(
                        call,
                        f"{call.name} works on the embeddings of {new.encoder.config.name}, and "
                        f"{name} on those of {other.encoder.config.name}. They need one encoder.",
                    )
            self._operators[call.name] = new
        return self._operators[call.name]

    def _published(self, call: ParsedCall) -> OperatorSourceConfig:
        given = self.job.operators
        # Gigabytes are not downloaded for an operator that the others could not work with.
        if call.name not in PUBLISHED or not all(
            self._operator(replace(call, name=name)).encoder.decoder for name in given
        ):
            known = f"Given: {', '.join(given)}" if given else f"pOps' are {', '.join(PUBLISHED)}"
            hint = f"Add --operator {call.name}=RUN. {known}."
            raise self._error(call, f"there is no operator {call.name}. {hint}")
        log.info(f"{call.name} is pOps' published operator, from {PUBLISHED_REPOSITORY}.")
        return OperatorSourceConfig.model_construct(
            path=PUBLISHED[call.name], repo=PUBLISHED_REPOSITORY
        )

    def _by_slot(self, call: ParsedCall, operator: TrainedOperator) -> dict[str, ParsedCall | Word]:
        slots, given = operator.slots, dict[str, ParsedCall | Word]()
        takes = f"{call.name} takes {', '.join(slots)}"
        for keyword, node in call.arguments:
            slot = next((each for each in slots if each not in given), None)
            if keyword:
                word = keyword.text
                slot = word if word == "guidance" else slot_named(word, operator)
            if slot is None:
                fault = f"not {keyword.text}" if keyword else "and no more"
                raise self._error(keyword or node, f"{takes}, {fault}")
            if slot in given:
                raise self._error(keyword or node, f"{slot} is given twice")
            given[slot] = node
        if (missing := [each for each in slots if each not in given]) and slots != [*GARMENTS]:
            hint = f"Give {missing[0]}, or {DROPPED} to have it invented."
            raise self._error(call, f"{takes}. {hint}")
        return given

    def _bind(self, call: ParsedCall, chosen: Mapping[tuple[str, bool], Value] | None) -> Call:
        """Bind the tree to `chosen` values. With None, only record each word's possible values."""
        operator = self._operator(call)
        given, values = self._by_slot(call, operator), dict[str, Any]()
        for slot, node in given.items():
            if isinstance(node, ParsedCall):
                if slot in (TEXT, "guidance"):
                    raise self._error(node, f"an operator's result cannot be the {slot}")
                values[slot] = self._bind(node, chosen)
            elif slot == "guidance":
                values[slot] = self._scale(node)
            elif node.text == DROPPED and not node.quoted:
                values[slot] = None
            elif node.quoted and slot == TEXT:
                values[slot] = node.text
            else:
                key = node.text, slot == TEXT
                if key not in self._choices:
                    self._choices[key] = self._texts(node) if key[1] else self._images(node)
                values[slot] = chosen[key] if chosen else None
        images = tuple(values.get(slot, ABSENT) for slot in operator.slots if slot != TEXT)
        return Call(call.name, operator, images, values.get(TEXT), values.get("guidance"))

    def _scale(self, word: Word) -> float:
        try:
            if 0 <= float(word.text) < math.inf:
                return float(word.text)
        except ValueError:
            pass
        raise self._error(word, "guidance must be a number, 0 or more")

    def _texts(self, word: Word) -> Sequence[Value]:
        if source := self.job.inputs.get(word.text):
            if source.drop:
                return [None]
            if source.texts:
                return ADJECTIVES if source.texts == "adjectives" else source.texts
        elif isinstance(text := self._values.get(word.text), str):
            return [text]
        raise self._error(word, "expected a text in quotes")

    def _images(self, word: Word) -> Sequence[Value]:
        value = self._values.get(word.text, word.text)
        if not isinstance(value, str | os.PathLike):
            return [Leaf(f"<{word.text}>", value)]
        source = self.job.inputs.get(word.text) or InputConfig.model_construct(path=str(value))
        if source.drop:
            return [None]
        if source.texts or not source.path:
            raise self._error(word, "expected an image, not a text")
        try:
            return listed(source)
        except InputError as error:
            raise self._error(word, str(error)) from None


def check(job: ComposeJob) -> None:
    Composer(job)


def run(job: ComposeJob) -> None:
    if job.to is None:
        raise InputError("the job has nowhere to put its results. Add: to=DIR")
    Composer(job).write()
