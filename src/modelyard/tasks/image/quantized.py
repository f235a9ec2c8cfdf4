"""`export --quantize`: shrinks an ONNX export, and scores it against the one that it replaces."""

import tempfile
from pathlib import Path

import torch

from modelyard.console import log
from modelyard.engine.device.hardware import name_of
from modelyard.engine.scorer import Scorer
from modelyard.errors import InputError, ModelyardError
from modelyard.runs.export.model_card import Quantized
from modelyard.runs.log import with_ends, with_interval
from modelyard.runs.objective import Objective
from modelyard.runs.schema import Results, scores_of
from modelyard.runs.weights import ONNX
from modelyard.tasks.image.scoring import image_batches
from modelyard.tasks.image.trust.checks import Trust
from modelyard.vision.onnx import open_onnx
from modelyard.vision.quantize import latency, quantize, replace_card

_SAMPLED_IMAGES = 128


def replace_with_quantized(
    scorer: Scorer, trust: Trust, folder: Path, kind: str, max_drop: float
) -> Quantized:
    """`folder` holds the fp32 export. The task's card gets the new file's thresholds."""
    task, target = scorer.task, folder / ONNX
    card = task.card()
    if len(list(folder.iterdir())) > 1:
        raise InputError("--quantize takes models of up to 2 GB, and this one is larger.")
    streams = [each.stream for each in task.evaluations().values() if not each.test]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = target.rename(Path(scratch, ONNX))
        before = scorer.score(source)
        samples = None if "privacy" in card else image_batches(streams, _SAMPLED_IMAGES)
        method = quantize(card, source, target, kind, samples)
        after = scorer.score(target)
        changes = require_small_drop(before, after, kind, max_drop)
        trust.reset_thresholds(open_onnx(card, target))
        replace_card(target, card)
        sizes = [path.stat().st_size / 1e6 for path in (target, source)]
        times = [1000 * latency(card, path) for path in (target, source)]
    facts = {
        "Quantised": method,
        "Size": "{:,.1f} MB; in fp32, {:,.1f} MB".format(*sizes),
        "Latency": "{:,.1f} ms for one image; in fp32, {:,.1f} ms".format(*times)
        + f" (onnxruntime on {name_of(torch.device('cpu'))})",
    }
    for name, values in scores_of(after).items():
        log.info(f"{kind} on {name}: {with_interval(values)}")
    log.info(f"{changes} Size: {facts['Size']}. Latency: {facts['Latency']}.")
    remark = f"This {kind} file was scored under onnxruntime as it was written. {changes}"
    scores = {name: with_ends(values) for name, values in scores_of(after).items()}
    return Quantized(facts, scores, remark)


def require_small_drop(before: Results, after: Results, kind: str, max_drop: float) -> str:
    """Compares the first score of each set. Returns what fp32 scored, in words."""
    said = []
    for name, values in scores_of(before).items():
        objective = Objective.among({name: values}, None, "auto")
        assert objective
        old, new = (each[name]["values"][objective.metric] for each in (before, after))
        # An error has its own units, so its rise counts as a share of it.
        drop = old - new if objective.sign > 0 else (new - old) / max(old, 1e-12)
        if not drop <= max_drop + 1e-9:
            other = " Or try --quantize fp16." if kind == "int8" else ""
            raise ModelyardError(
                f"In {kind}, the {objective.metric} on {name} goes from {old:.4f} to {new:.4f}, so "
                f"nothing is written. To accept that, give a --max-drop above {drop:.3f}.{other}"
            )
        said.append(f"{objective.metric} on {name} is {old:.4g}")
    return f"In fp32, {' and '.join(said)}."
