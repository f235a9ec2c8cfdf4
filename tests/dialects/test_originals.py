"""The same LLaMA-Factory file gives the tokens, losses and gradients of LLaMA-Factory and TRL.

benchmarks/vlm_values.py runs those two, and writes the expected values.
"""

import json
import re
from pathlib import Path

import numpy as np
import original_cases as cases
import pytest

import modelyard
from modelyard.tasks.vlm.task import VlmTask

EXPECTED = {
    path.stem: json.loads(path.read_text())
    for path in Path(__file__).with_name("expected").glob("*.json")
}
# LLaMA-Factory 0.9.5 with TRL 0.24 computes the sigmoid loss, whichever of these is asked for.
del EXPECTED["llamafactory"]["hinge"], EXPECTED["llamafactory"]["ipo"]
# It also divides by each row's first token, which is never predicted. These are the other tokens.
FIRST_TOKEN_COUNTS = {"pt": 92, "pt_unpacked": 92, "train_on_prompt": 249}
QUICK = {"pt", "thinking", "tools", "images_accumulated", "packing", "dft", "adamw", "rm", "kto"}
QUICK |= {
    "dpo_smoothed",
    "dpo_ftx",
    "dpo_images",
    "hinge",
    "ipo",
    "orpo",
    "simpo",
    "galore",
    "apollo",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases.write(path := tmp_path_factory.mktemp("cases"))
    return path


def trained(case, monkeypatch):
    built, build = [], VlmTask.build

    def build_alike(task, load):
        cases.start_alike(model := build(task, load))
        built[:] = task, model
        return model

    monkeypatch.setattr(VlmTask, "build", build_alike)
    with cases.gradients(lambda: built[1]) as gradients:
        modelyard.train(f"{case}.yaml", f"runs/{case}", ["runtime.threads=1", "runtime.workers=0"])
    rows = map(json.loads, Path(f"runs/{case}/metrics.jsonl").read_text().splitlines())
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    return losses, gradients, list(texts(built[0]))


def texts(task):
    stream, tokenizer = task.streams()["train"], task.encoder.tokenizer
    for index in range(len(stream)):
        row = [cases.marked(tokenizer, x.ids, x.labelled) for x in stream.load(index, 0)["rows"]]
        # A row holds a pair, a record with KTO's mismatched twin, or packed records.
        yield from {"rm": row, "dpo": row, "kto": row[:1]}.get(
            task.config.task.stage, ["".join(row)]
        )


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in cases.CASES],
)
def test_a_run_equals_the_originals(case, folder, monkeypatch):
    monkeypatch.chdir(folder)
    losses, gradients, ours = trained(case, monkeypatch)
    results = {peer: found[case] for peer, found in EXPECTED.items() if case in found}
    assert results
    for peer, theirs in results.items():
        if (peer, case) == ("trl", "rm"):  # Its rewards have no labels.
            assert [re.sub(r"\[\[|]]", "", text) for text in ours] == theirs["texts"]
        else:
            assert ours == theirs["texts"], peer
        found, expected = np.c_[losses, gradients], np.c_[theirs["losses"], theirs["gradients"]]
        if peer == "llamafactory" and case in FIRST_TOKEN_COUNTS:
            predicted = FIRST_TOKEN_COUNTS[case]
            found, expected = found[:1] * predicted / (predicted + len(ours)), expected[:1]
        assert found[:, 0] == pytest.approx(expected[:, 0], rel=2e-5), peer
        errors = np.abs(found - expected)[:, 1:] / expected[:, 1:2]  # over the gradient's norm
        assert errors.max() < 2e-4, peer
