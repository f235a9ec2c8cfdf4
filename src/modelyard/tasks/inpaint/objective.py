"""The losses of the GAN, and the two updates that make a step."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from modelyard.data.stream import Batch
from modelyard.engine.task import Losses, SurveyedTerm, Term, Update, summed
from modelyard.tasks.inpaint.metrics.scoring import hole_error
from modelyard.tasks.inpaint.model.augment import blur
from modelyard.tasks.inpaint.model.conditioning import Conditioning, normalise
from modelyard.tasks.inpaint.model.networks import Gan
from modelyard.tasks.inpaint.model.projected import ProjectedDiscriminator
from modelyard.tasks.inpaint.recipe import InpaintRun


class Objective:
    """Makes the updates of each step, from the config's losses."""

    def __init__(self, config: InpaintRun, model: Gan) -> None:
        self.config, self.loss, self.model = config, config.task.loss, model

    def plan(self, step: int) -> Sequence[Update]:
        loss, sigma = self.loss, self._blur_sigma(step)
        weights = {"d_loss": 1, "drift": loss.drift, "real_score": 0, "fake_score": 0}
        d_loss = partial(self.discriminator_loss, sigma=sigma)
        d_terms = [Term("train", d_loss, weights)]
        if loss.adversarial == "masked_hinge":
            d_terms = [SurveyedTerm("train", d_loss, weights, survey=self.count_hole_cells)]
        if loss.r1.weight and step % loss.r1.every == 0:
            # Compiled graphs cannot be differentiated twice.
            compiled = self.config.runtime.compile is True
            r1 = torch.compiler.disable(self.r1) if compiled else self.r1
            d_terms.append(Term("train", r1, loss.r1.weight * loss.r1.every / 2))
        weights = {"g_loss": 1, "reconstruction": loss.reconstruction}
        weights["feature_matching"] = loss.feature_matching
        g_term = Term("train", partial(self.generator_loss, sigma=sigma), weights)
        return [Update("discriminator", d_terms), Update("generator", [g_term])]

    def _blur_sigma(self, step: int) -> float:
        projected = self.config.task.discriminator.projected
        if not projected or not projected.blur:
            return 0
        seen = step * self.config.train.batch_size
        return projected.blur.sigma * max(0, 1 - seen / projected.blur.images)

    def discriminator_loss(self, batch: Batch, sigma: float = 0) -> Losses:
        inputs, network = self.model.inputs(batch), self.model.discriminator
        with torch.no_grad():
            images = normalise(batch["image"]), self.model.generator(inputs, batch["z"][:, 0])
        if isinstance(network, ProjectedDiscriminator):
            real, fake = network(*(blur(each, sigma) for each in images))
        else:
            real, fake = ([scores[:, None]] for scores in network(inputs, *images)[0])
        if self.loss.adversarial == "masked_hinge":
            holes = network.hole_cells(inputs.mask)
            means = [batch[f"hole_cells_{number}"] for number in range(len(holes))]
            losses = list(map(masked_hinge, real, fake, holes, means))
        else:
            cost = logistic if self.loss.adversarial == "logistic" else hinge
            losses = list(map(cost, real, fake))
        loss = torch.stack(losses).sum(0)
        real_cells, fake_cells = torch.cat(real, 1), torch.cat(fake, 1)
        scores = {"real_score": real_cells.mean(1), "fake_score": fake_cells.mean(1)}
        return summed(batch, d_loss=loss, drift=real_cells.square().mean(1), **scores)

    def count_hole_cells(self, batch: Batch) -> Losses:
        """The masked hinge divides by counts over the whole step, however that is split."""
        holes = self.model.discriminator.hole_cells(batch["mask"])
        return summed(batch, **{f"hole_cells_{n}": each.sum(1) for n, each in enumerate(holes)})

    def r1(self, batch: Batch) -> Losses:
        config, inputs = self.loss.r1, self.model.inputs(batch)
        real = normalise(batch["image"]).requires_grad_()
        scores, _ = self.model.discriminator(inputs, real)
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        if config.hole_only:
            gradient = gradient * ~inputs.mask
        penalty = gradient.square().sum((1, 2, 3))
        if config.per_pixel:
            penalty = penalty / (~inputs.mask).sum((1, 2, 3)).clamp(min=1)
        if config.times_size:
            penalty = penalty * real[0].numel()
        return summed(batch, r1=penalty)

    def generator_loss(self, batch: Batch, sigma: float = 0) -> Losses:
        config, inputs, network = self.loss, self.model.inputs(batch), self.model.discriminator
        real, painted = normalise(batch["image"]), self.model.generator(inputs, batch["z"][:, 1])
        if isinstance(network, ProjectedDiscriminator):
            (logits,) = network(blur(painted, sigma))
            features = self._features(inputs, painted) if config.feature_matching else []
        else:
            scores, features = network(inputs, painted)
            logits = [scores.T]
        costs = [softplus(-x) if config.adversarial == "logistic" else -x for x in logits]
        losses = {"g_loss": torch.stack([each.mean(1) for each in costs]).sum(0)}
        if config.reconstruction:
            losses["reconstruction"] = hole_error(inputs, painted, real)
        if config.feature_matching:
            with torch.no_grad():
                targets = self._features(inputs, real)
            pairs = zip(features, targets, strict=True)
            gaps = [(ours - theirs).float().abs().mean((1, 2, 3)) for ours, theirs in pairs]
            losses["feature_matching"] = torch.stack(gaps).mean(0)
        return summed(batch, **losses)

    def _features(self, inputs: Conditioning, images: Tensor) -> list[Tensor]:
        network = self.model.discriminator
        if isinstance(network, ProjectedDiscriminator):
            return network.features(images)
        return network(inputs, images)[1]


def logistic(real: Tensor, fake: Tensor) -> Tensor:
    """The discriminator's loss for each sample, from N x cells logits."""
    return (softplus(-real) + softplus(fake)).mean(1)


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    return (relu(1 - real) + relu(1 + fake)).mean(1)


def masked_hinge(real: Tensor, fake: Tensor, hole: Tensor, mean_hole_cells: float) -> Tensor:
    """The hinge loss in which a painted image's cells outside the hole count as real."""
    as_fake = hole * relu(1 + fake)
    as_real = hole * relu(1 - real) + (1 - hole) * (relu(1 - real) + relu(1 - fake)) / 2
    mean_kept_cells = hole.shape[1] - mean_hole_cells
    return as_fake.sum(1) / (mean_hole_cells or 1) + as_real.sum(1) / (mean_kept_cells or 1)
