"""Tiny tasks, registered the way a user's package would register them."""

import random

import torch
from torch import nn
from torch.nn.functional import softplus

import modelyard
from modelyard import Evaluation, TensorStream, Term, Update


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def total(losses, batch):
    return (losses * batch["weight"]).sum(), batch["weight"].sum()


class SequencesConfig(modelyard.TaskConfig):
    size: int = 10
    val_size: int = 21
    dropout: float = 0
    batchnorm: bool = False
    lengths: tuple[int, ...] = (1, 3, 10, 50, 0)
    poison: dict[str, str] = {}  # noqa: RUF012
    """By draw, a number to multiply that batch's targets with."""


class Tokens(modelyard.Stream):
    def __init__(self, config, size, noise):
        self.config, self.size, self.noise = config, size, noise

    def __len__(self):
        return self.size

    def load(self, index, draw):
        x, lengths = randn(index, 50, 4), self.config.lengths
        y = x.sum(1) * float(self.config.poison.get(str(draw), 1) if self.noise else 1)
        mask = torch.arange(50) < lengths[index % len(lengths)]
        return {"x": x + self.noise * torch.randn(50, 4), "y": y, "mask": mask}


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.dropout = nn.Linear(7, 7), nn.Dropout(config.dropout)
        self.norm = nn.BatchNorm1d(50) if config.batchnorm else nn.Identity()

    def forward(self, x):
        return x + self.dropout(self.norm(self.linear(x)).tanh())


class Sequences(modelyard.Task):
    """Regression on tokens. Samples have different numbers of labelled ones."""

    config_class = SequencesConfig

    def build(self, load):
        task = self.config.task
        return nn.Sequential(nn.Linear(4, 7), Block(task), Block(task), nn.Linear(7, 1))

    def streams(self):
        return {"train": Tokens(self.config.task, self.config.task.size, noise=0.1)}

    def plan(self, step):
        return [Update("main", [Term("train", self.loss, count=lambda b: self.mask(b).sum())])]

    def mask(self, batch):
        return batch["mask"] * batch["weight"][:, None]

    def loss(self, batch):
        errors = (self.model(batch["x"])[..., 0].float() - batch["y"]).square()
        return {"loss": ((errors * self.mask(batch)).sum(), self.mask(batch).sum())}

    def evaluations(self):
        task = self.config.task
        return {"val": Evaluation(Tokens(task, task.val_size, noise=0), self.loss)}


class Points(modelyard.Stream):
    group = 2

    def __len__(self):
        return 32

    def load(self, index, draw):
        return {"real": randn(index, 2) * 0.3 + 2, "z": torch.randn(2, 3)}


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(2, 8), nn.Linear(9, 1)

    def forward(self, points):
        hidden = self.inner(points).tanh()
        spread = (hidden.view(-1, 2, 8).var(1) + 1e-4).sqrt().mean(1)  # couples pairs of samples
        return self.outer(torch.cat([hidden, spread.repeat_interleave(2)[:, None]], 1))[:, 0]


class Gan(modelyard.Task):
    def build(self, load):
        generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        return nn.ModuleDict({"g": generator, "d": Critic()})

    def optimizers(self):
        return {name: network.parameters() for name, network in self.model.items()}

    def streams(self):
        return {"points": Points()}

    def plan(self, step):
        lazy = [Term("points", self.r1, weight=4)] if step % 4 == 0 else []
        return [
            Update("d", [Term("points", self.critic), *lazy]),
            Update("g", [Term("points", self.generator)]),
        ]

    def critic(self, batch):
        g, d = self.model.g, self.model.d
        fake = g(batch["z"][:, 0]).detach()
        return {"d": total(softplus(-d(batch["real"])) + softplus(d(fake)), batch)}

    def r1(self, batch):
        real = batch["real"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.model.d(real).sum(), real, create_graph=True)
        return {"r1": total(slope.square().sum(1), batch)}

    def generator(self, batch):
        return {"g": total(softplus(-self.model.d(self.model.g(batch["z"][:, 1]))), batch)}


class TwoStreamsConfig(modelyard.TaskConfig):
    turns: str = "ab"
    """The streams of each step, in a cycle: `ab` is joint, and `a,a,b` interleaved."""
    drawn: bool = False
    frozen_steps: tuple[int, ...] = ()


class TwoStreams(modelyard.Task):
    config_class = TwoStreamsConfig
    supports_privacy = True

    def build(self, load):
        return nn.ModuleDict({"trunk": nn.Linear(3, 5), "a": nn.Linear(5, 1), "b": nn.Linear(5, 1)})

    def streams(self):
        a, b = randn(1, 9, 3), randn(2, 14, 3)
        return {"a": TensorStream(x=a, y=a.sum(1)), "b": TensorStream(x=b, y=b[:, 0])}

    def plan(self, step):
        task = self.config.task
        self.model.trunk.requires_grad_(step not in task.frozen_steps)
        turns = task.turns.split(",")
        turn = random.Random(step).choice(turns) if task.drawn else turns[step % len(turns)]
        return [Update("main", [Term(s, self.loss(s), weight=3 if s == "b" else 1) for s in turn])]

    def loss(self, name):
        def of(batch):
            guess = self.model[name](self.model.trunk(batch["x"]).tanh())[:, 0]
            return {name: total((guess - batch["y"]).square(), batch)}

        return of
