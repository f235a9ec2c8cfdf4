"""What the host does during a step, and how often it waits for the device."""

import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial

import every_task
import pytest
import standin_cuda
import torch
from every_task import anonymize, classify, multitask, operator, private, vlm

import modelyard
from modelyard.engine.inference import Inference
from modelyard.engine.privacy.noise import Noise
from modelyard.engine.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]


def train(task):
    sections = {"train": {"steps": 5, "log_every": 5}, "evaluation": {"every": 5}}
    sections |= {"checkpoint": {"every": 5}, "runtime": {"device": "cuda"}}
    modelyard.train(every_task.config(task, **sections), "run")


@contextmanager
def waits():
    """Counts where the host waits. On a real GPU, torch reports all waits but those for events."""
    found = Counter()
    if standin_cuda.installed():
        standin_cuda.syncs.clear()
        yield found
        found.update(standin_cuda.syncs)
        return
    with warnings.catch_warnings(record=True, action="always") as raised:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    synchronising = (each for each in raised if "called a synchronizing" in str(each.message))
    found.update(f"{each.filename}:{each.lineno}" for each in synchronising)


def waits_in(owner, name, monkeypatch):
    """Gains, at each call of a method, where it waited and how often."""
    calls, method = [], getattr(owner, name)

    def counted(*arguments):
        with waits() as found:
            calls.append(found)
            return method(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def private_resnet():
    return private() | classify()


@pytest.mark.parametrize(
    ("task", "most"),
    [
        *(
            (task, 0)
            for task in (classify, private, private_resnet, multitask, anonymize, operator)
        ),
        *(
            pytest.param(partial(vlm, kind), 2, id=kind)
            for kind in ("llama", "idefics3", "qwen2_5_vl", "qwen3_vl")
        ),
    ],
)
def test_waits_in_a_step_between_log_lines(task, most, monkeypatch):
    steps = waits_in(Trainer, "_step", monkeypatch)
    train(task)
    _, *between, logged = steps
    assert len(between) == 3 and logged
    assert [each for each in between if each.total() > most] == []


@pytest.mark.skipif(not standin_cuda.installed(), reason="only the stand-in counts events")
@pytest.mark.parametrize("task", [classify, multitask, operator])
def test_an_evaluation_waits_for_its_results_alone(task, monkeypatch):
    evaluations = waits_in(Inference, "evaluate", monkeypatch)
    train(task)
    assert evaluations[-1].total() == 1, evaluations[-1]


def test_noise_after_the_first_step_is_drawn_ahead_and_is_the_same(monkeypatch):
    drawn, same = {"in the step": [], "ahead": []}, []
    on_host, take, loop = Noise._on_host, Noise.take, Trainer._train_steps

    def recorded(noise, draw):
        waiting = threading.current_thread() is threading.main_thread()
        drawn["in the step" if waiting else "ahead"].append(draw.step)
        return on_host(noise, draw)

    def compared(noise, draw):
        values = take(noise, draw)
        same.append(torch.equal(values.cpu(), on_host(noise, draw)))
        return values

    def started(self):
        monkeypatch.setattr(Noise, "_on_host", recorded)
        monkeypatch.setattr(Noise, "take", compared)
        loop(self)

    monkeypatch.setattr(Trainer, "_train_steps", started)
    train(private)
    assert drawn == {"in the step": [0], "ahead": [1, 2, 3, 4]}
    assert same == [True] * 5
