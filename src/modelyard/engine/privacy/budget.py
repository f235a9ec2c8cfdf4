"""How much privacy a run spends, where it must stop, and the record of both in run.json."""

import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.utils import get_noise_multiplier

from modelyard.console import log
from modelyard.engine.config import PrivacyConfig
from modelyard.engine.privacy.randomness import Secret
from modelyard.engine.world import World
from modelyard.errors import InputError
from modelyard.runs.folder import RunFolder

_TIGHT_BELOW = 60  # beyond such an epsilon, the PRV accountant needs gigabytes


@cache
def epsilon(noise: float, rate: float, steps: int, delta: float, error: float = 0.01) -> float:
    """An upper bound for so many steps of the Poisson-sampled Gaussian mechanism."""
    if not steps:
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about Renyi orders, and log(0) at a rate of 1
        loose, tight = RDPAccountant(), PRVAccountant()
        loose.history = tight.history = [(noise, rate, steps)]
        if (bound := float(loose.get_epsilon(delta))) > _TIGHT_BELOW:
            return bound
        return float(tight.get_epsilon(delta, eps_error=error))


@cache
def _noise_for(target: float, rate: float, steps: int, delta: float) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return get_noise_multiplier(
                target_epsilon=target,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                accountant="prv" if target < _TIGHT_BELOW / 2 else "rdp",
                epsilon_tolerance=target / 200,
            )
        except ValueError as error:
            raise InputError(f"privacy.epsilon: no noise is enough for {target:g}") from error


class Budget:
    """Streams are accounted apart, since a sample is in one. The run's epsilon is their highest."""

    def __init__(
        self,
        config: PrivacyConfig,
        rates: Mapping[str, float],
        turns: Mapping[str, Sequence[int]],
        steps: int,
    ) -> None:
        """`turns` lists, for each stream, the steps from 0 that draw a batch of it."""
        self.config, self.rates, self.turns, self.steps = config, rates, turns, steps
        self.secret = Secret.new()
        self.lost: Counter[str] = Counter()
        """Draws of each stream that were made under a key that is gone."""
        self._reserved = 0
        self.noise = config.noise_multiplier or max(
            _noise_for(config.epsilon, rates[name], len(drawn), config.delta)
            for name, drawn in turns.items()
        )
        self.last_step = self._last_affordable()
        if not self.last_step:
            raise InputError(
                f"privacy: one step spends epsilon {self._epsilon(1):.3g}, over the budget. "
                "Raise noise_multiplier, or leave it out."
            )

    def spent(self, step: int) -> float:
        """Epsilon after so many steps. Before the last, a bound that is ten times as quick."""
        total = self._epsilon(self.last_step)
        return total if step >= self.last_step else min(total, self._epsilon(step, error=0.1))

    def _epsilon(self, step: int, error: float = 0.01) -> float:
        draws = self._draws(step)
        return max(
            epsilon(self.noise, rate, draws[name] + self.lost[name], self.config.delta, error)
            for name, rate in self.rates.items()
        )

    def _draws(self, step: int) -> Counter[str]:
        return Counter({name: bisect_left(drawn, step) for name, drawn in self.turns.items()})

    def _last_affordable(self) -> int:
        limit = self.config.epsilon
        if limit is None or self._epsilon(self.steps) <= limit:
            return self.steps
        return bisect_right(range(1, self.steps), limit, key=self._epsilon)

    def statement(self, step: int) -> dict[str, Any]:
        """The guarantee, for a model's card."""
        return {
            "epsilon": self.spent(step),
            "delta": self.config.delta,
            "noise_multiplier": self.noise,
            "clip": self.config.clip,
            "sample_rates": dict(self.rates),
        }

    def take_up(self, run: RunFolder, world: World, start: int) -> None:
        """Go on with the run's key, noise and debts, or record them for the first time."""

        def settle() -> tuple[Secret, dict[str, Any]]:
            secret, record = self.secret, {"noise_multiplier": self.noise, "reached": 0, "lost": {}}
            if earlier := run.info().get("privacy"):
                record, secret = earlier, Secret.find(earlier["key"]) or secret
            if earlier and secret.name != earlier["key"]:
                lost = Counter(record["lost"]) + (
                    self._draws(record["reached"]) - self._draws(start)
                )
                log.warning(
                    "the run's secret key is not on this machine, so it goes on with other "
                    f"samples and noise, and the {max(0, record['reached'] - start):,} steps that "
                    "may have followed its checkpoint are charged to epsilon too"
                )
                record |= {"reached": start, "lost": lost}
            secret.store()
            run.update(privacy=record | {"key": secret.name})
            return secret, record

        self.secret, record = world.on_main(settle)
        self.noise, self.lost = record["noise_multiplier"], Counter(record["lost"])
        self._reserved = record["reached"]
        self.last_step = max(start, self._last_affordable())

    def reserve(self, run: RunFolder, step: int) -> None:
        """On rank 0, before a step: record that it may have been taken, and a few after it."""
        if step > self._reserved:
            self._reserved = min(self.last_step, step + self.steps // 100)
            run.update(privacy=run.info()["privacy"] | {"reached": self._reserved})
