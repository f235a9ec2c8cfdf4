"""An export's README.md, from what every run records. It names no folder of this machine."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from modelyard import __version__
from modelyard.config.stored import dotted
from modelyard.console import log
from modelyard.errors import InputError
from modelyard.runs.files import write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import headline, intervals, with_ends
from modelyard.runs.schema import Scores, scores_of
from modelyard.runs.weights import Weights, read_card

_LONGEST_LIST = 30


@dataclass
class ModelInfo:
    """The task-specific parts of an export's README."""

    snippet: str
    """Python that loads it."""
    library: str = "modelyard"
    remark: str = ""
    """Follows the snippet."""
    pipeline: str | None = None
    """The Hub's name for this kind of model."""
    base: Mapping[str, Any] | None = None
    """The `name` and `revision` of the pretrained model that the weights come from."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Sequence[str] = ()
    """The dotted keys of the card that say how inputs are prepared. Without any, all are shown."""
    steps: str = ""
    """The preprocessing, in words."""
    scores: tuple[Scores, str] | None = None
    """Scores and a remark on them, if the export is not the model that the run's scores are of."""


@dataclass(frozen=True)
class Quantized:
    """What was measured of a quantised export."""

    facts: Mapping[str, str]
    scores: Scores
    remark: str

    def add_to(self, info: ModelInfo, private: bool, data: str | None) -> None:
        """`data` is what was scored, if not the run's own validation set."""
        info.facts = {**info.facts, **self.facts}
        other = data and f" The data was not the run's own, but {_plain(public_name(f'./{data}'))}."
        if not private:
            info.scores = self.scores, self.remark + (other or "")


def write_model_card(
    folder: Path, name: str, run: RunFolder, trained: Weights, info: ModelInfo
) -> None:
    """`folder` holds the export of `trained`. `run` may be an earlier export, with no records."""
    from huggingface_hub import EvalResult, ModelCardData  # slow to import

    card, task = trained.card, trained.card["task"]
    config: Mapping[str, Any] = {}
    try:
        config = dict(dotted(run.stored_config())) if run.exists() else {}
    except InputError as error:  # a damaged config must not stop the export
        log.warning(f"the model card will say less, since {error}")
    base, _ = _base(info, config)
    scores, remark = info.scores or _scores(run, trained, config)
    front = ModelCardData(
        model_name=name,
        library_name=info.library,
        pipeline_tag=info.pipeline,
        tags=["modelyard", task, *(["differential-privacy"] if "privacy" in card else [])],
        base_model=base if base and _is_hub_id(base) else None,
        eval_results=[
            EvalResult(info.pipeline or task, dataset, dataset, metric, value)
            for dataset, values in scores.items()
            for metric, value in headline(values).items()
            if metric != "count" and math.isfinite(value)
        ]
        or None,
    )
    sections = {
        "Model": _table(("", ""), _facts(info, config, trained)),
        "Use": f"```python\n{info.snippet}\n```\n\n{info.remark}".strip(),
        "Data": _data(run, config, private="privacy" in card),
        "Metrics": "\n\n".join(filter(None, [remark, _metrics(scores)])),
        "Preprocessing": _preprocessing(card, info),
        "Privacy": _privacy(card),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    write_text(folder / "README.md", f"---\n{front.to_yaml()}\n---\n\n# {_plain(name)}\n{body}")


def _base(info: ModelInfo, config: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The name and revision of the pretrained model. Older cards leave the name to the config."""
    if info.base:
        return info.base.get("name"), info.base.get("revision")
    if config.get("init_from"):
        return None, None
    named = config.get("task.model.name") if config.get("task.model.pretrained") else None
    return named, None


def _facts(info: ModelInfo, config: Mapping[str, Any], trained: Weights) -> list[tuple[str, Any]]:
    base, revision = _base(info, config)
    averaged = config.get("train.ema") and not trained.raw
    weights = "final" if trained.step is None else f"checkpoint of step {trained.step:,}"
    facts = {
        "Task": trained.card["task"],
        **info.facts,
        "Base model": base,
        "Revision": revision or ("not recorded" if base and _is_hub_id(base) else None),
        "Started from": config.get("init_from"),
        "Weights": config and (f"{weights}, averaged" if averaged else weights),
        "Exported by": f"modelyard {__version__}",
    }
    return [(key, value) for key, value in facts.items() if value]


def _scores(run: RunFolder, trained: Weights, config: Mapping[str, Any]) -> tuple[Scores, str]:
    """What the run measured on these very weights, and a remark on it."""
    if not run.exists():
        return {}, "Not known: this was exported from another export, not from its run."
    if "privacy" in trained.card:
        return {}, "Left out: they were scored without noise, on data that may be private too."
    info, results = run.info(), {}
    remark = "Scored by the run on held-out data, with the weights that are exported here."
    if trained.raw and config.get("train.ema"):
        return {}, "None: the run scored its averaged weights, and these are the raw ones."
    final = trained.step in (None, info.get("final_step"))
    if final and trained.step is not None:  # Calibrating changes the final weights alone.
        final = "temperatures" not in read_card(run.path)
    if final:
        results = info.get("results", {})
    else:
        evaluated = run.checkpoints.state(trained.step or 0)["progress"]["evaluated"]
        if evaluated and evaluated["step"] == trained.step:
            results = scores_of(evaluated["results"])
    precision = info.get("hardware", {}).get("precision", "fp32")
    rescored = final and info["versions"]["modelyard"] not in ("0.1.0", "0.2.0")
    if precision != "fp32" and not (rescored or "precision" in trained.card):
        remark += f" The run computed them in {precision}, so `eval` may differ a little."
    if not results:
        return {}, "None: the run did not score these weights."
    return {name: with_ends(values) for name, values in results.items()}, remark


def _metrics(scores: Scores) -> str:
    rows = []
    for dataset, values in scores.items():
        spans = {name: "{:.4g} to {:.4g}".format(*ends) for name, ends in intervals(values).items()}
        rows += [
            (dataset, f"{values['count']:,}", metric, f"{value:.4g}", spans.get(metric, ""))
            for metric, value in headline(values).items()
            if metric != "count"
        ]
    width = 5 if any(row[-1] for row in rows) else 4
    header = "Set", "Samples", "Metric", "Value", "95% interval"
    return _table(header[:width], [row[:width] for row in rows])


def _data(run: RunFolder, config: Mapping[str, Any], private: bool) -> str:
    if not run.exists():
        return "Not known."
    names: dict[str, list[str]] = {}
    for keys, value in _leaves(config.get("task")):
        if "data" in keys and isinstance(value, str) and (_is_place(value) or value == "synthetic"):
            # Both data.train and data.train[0].path name the set `train`.
            at = keys.index("data")
            names.setdefault(" ".join(keys[:at] + keys[at + 1 : at + 2]), []).append(value)
    counts = {
        " ".join(keys[:-1]): f"{value:,}"
        for keys, value in _leaves({} if private else run.info()["data"])
        if keys[-1] == "count" and isinstance(value, int)
    }
    rows = [
        (key.removeprefix("routines ") or "data", names.get(key, ""), counts.get(key, ""))
        for key in sorted({*names, *counts})
    ]
    table = _table(("Set", "Name", "Samples"), rows)
    return f"{table}\n\nA private run's counts are left out.".lstrip() if private else table


def _preprocessing(card: Mapping[str, Any], info: ModelInfo) -> str:
    known = dict(dotted(card))
    shown = {key: known[key] for key in info.preprocessing if known.get(key)} or {
        key: value for key, value in card.items() if key not in ("task", "privacy")
    }
    rows = [
        (f"{key}.{inner}" if inner else key, each)
        for key, value in shown.items()
        for inner, each in (value.items() if isinstance(value, Mapping) else [("", value)])
        if each not in (None, {})
    ]
    if not rows:
        return "The task records none."
    text = f"`card.json` holds these settings. {info.steps}".strip()
    return f"{text}\n\n{_table(('Key', 'Value'), rows)}"


def _privacy(card: Mapping[str, Any]) -> str:
    if not (spent := card.get("privacy")):
        return ""
    epsilon = math.ceil(spent["epsilon"] * 1000) / 1000  # a bound must not be rounded down
    return (
        f"Trained by DP-SGD, with epsilon {epsilon:g} at delta {spent['delta']:g} for each "
        f"training sample. The noise multiplier was {spent['noise_multiplier']:.3g}. The budget "
        "covers this run alone: not the weights that it started from, nor other runs on that data."
    )


def _leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(each, (*keys, str(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, keys)
    else:
        yield keys, value


def _is_place(text: str) -> bool:
    return text.startswith(("/", "./", "../", "~/")) or "://" in text


def _is_hub_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) is not None


def public_name(text: str) -> str:
    """Of a path or URL, only the last name: no folder, host, password or signature."""
    if "://" in text:
        text = "/" + re.split(r"[?#]", text.partition("://")[2])[0].partition("/")[2]
    return PurePosixPath(text).name if _is_place(text) else text


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - _LONGEST_LIST:,} more"] if len(value) > _LONGEST_LIST else []
        return ", ".join([*map(_shown, value[:_LONGEST_LIST]), *more])
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_shown(each)}" for key, each in value.items()) + "}"
    return public_name(value) if isinstance(value, str) else json.dumps(value)


def _plain(text: str) -> str:
    """Markup in a name is shown as text."""
    return re.sub(r"[\\`*\[\]<>|&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(_shown(x)) for x in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""
