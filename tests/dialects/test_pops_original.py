"""A pOps file gives the losses, gradients, weights and samples of pOps' own code.

The expected values come from its `Coach.train` and `pOpsPipeline` at commit 1ba0fc8, in fp32 on a
CPU. Only its data loader, its random draws and its preview sheets were replaced, as they are here.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pops_cases as cases
import pytest
import torch
from operator_helpers import layout
from runs_helpers import weights
from safetensors.torch import load_file

import modelyard
from modelyard.hub import import_diffusers
from modelyard.optim.optimizer import Optimizer
from modelyard.tasks.operator.config import EncoderConfig
from modelyard.tasks.operator.data.dataset import OperatorExample
from modelyard.tasks.operator.data.streams import TrainStream
from modelyard.tasks.operator.model.encoder import FrozenEncoder

EXPECTED = json.loads((Path(__file__).parent / "expected/pops/values.json").read_text())


@dataclass(frozen=True)
class Picture:
    mode: str
    step: int
    number: int
    varies = False

    def render(self):
        return cases.images(self.mode, self.step)[self.number]


def load(stream, index, step):
    mode = stream.examples.config.mode
    *inputs, target = (Picture(mode, step, n) for n in range(len(cases.images(mode, step))))
    first, rest = cases.dropped(mode, step)
    kept = tuple(None if (rest if n else first) else each for n, each in enumerate(inputs))
    texts = (cases.TEXT, rest, cases.GOAL) if mode == "instruct" else ()
    sample = stream.table.sample(OperatorExample(kept, target, *texts), recur=False)
    draws = {"timestep": torch.tensor(cases.TIMESTEPS[step]), "noise": cases.diffusion_noise(step)}
    return sample | draws


@pytest.mark.parametrize("name", cases.CASES)
def test_training_and_sampling_equal_pops(name, here, monkeypatch):
    mode, prior = cases.CASES[name]["mode"], cases.repository(here / "prior")
    paths = {"dataset_path": str(layout(mode, "data", 2)), "pretrained_prior_path": str(prior)}
    quiet = {"log_validation": 0, "log_image_frequency": 0, "num_workers": 0}
    Path("a.json").write_text(json.dumps(cases.FILE | cases.CASES[name] | paths | quiet))
    gradients, step = [], Optimizer.step

    def watched(self, *arguments, **options):
        gradients.append(cases.summary({k: p.grad for k, p in self.parameters.items()}))
        return step(self, *arguments, **options)

    monkeypatch.setattr(TrainStream, "load", load)
    monkeypatch.setattr(Optimizer, "step", watched)
    modelyard.train("a.json", "run", ["task.data.val_fraction=0", "train.log_every=1"])

    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    start = load_file(prior / "prior/diffusion_pytorch_model.safetensors")
    end = start | weights("run")
    inputs = {f"x{n}": image for n, image in enumerate(cases.images(mode, 0)[:-1])}
    tree = f"op({', '.join([*inputs, *[repr(cases.TEXT)] * (mode == 'instruct')])})"
    results = modelyard.compose(
        tree, {"op": "run"}, inputs, seed=cases.SEED, guidance=cases.GUIDANCE
    )
    found = {
        "losses": [line["train/loss"] + 10 * line.get("train/text_loss", 0) for line in lines],
        "gradients": gradients,
        "change": cases.summary({key: end[key] - start[key] for key in start}),
        "samples": [result["embedding"] for result in results],
        "negative": FrozenEncoder(EncoderConfig(name=str(prior))).blank(torch.device("cpu"))[0],
    }
    # diffusers' last step multiplies by b / (1 - (1 - b)), which float32 rounds to 0.9995.
    scheduler = import_diffusers("diffusers", "A test").UnCLIPScheduler()
    rounding = scheduler.betas[0] / (1 - scheduler.alphas_cumprod[0])
    found["samples"] = start["clip_mean"].lerp(torch.tensor(found["samples"]), rounding)
    for key, expected in EXPECTED[name].items():
        error = np.abs(np.subtract(np.asarray(found[key]), expected)).max() / np.abs(expected).max()
        assert error < 1e-4, key
