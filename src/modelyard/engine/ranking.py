"""Which evaluations are the best, by the metric that the config names."""

import math

from modelyard.engine.config import EvaluationConfig
from modelyard.engine.state import TrainState
from modelyard.errors import InputError
from modelyard.runs.objective import Objective, metrics_in
from modelyard.runs.schema import Results, ScoredStep, scores_of


class Ranking(Objective):
    """The objective, applied to the steps of one run."""

    @classmethod
    def choose(cls, config: EvaluationConfig, trial: Results) -> "Ranking | None":
        """Check the metric's name against the results of a trial evaluation."""
        scores = scores_of(trial)
        if not (names := metrics_in(scores)):
            if config.metric or config.patience or config.final == "best" or config.goal != "auto":
                raise InputError("evaluation asks for a best checkpoint, but nothing is held out")
            return None
        if ranking := cls.among(scores, config.metric, config.goal):
            return ranking
        choices = ", ".join(map("|".join, names))
        raise InputError(f"evaluation.metric: there is no {config.metric}. Choose from {choices}.")

    def ties(self, best: ScoredStep, last: ScoredStep) -> bool:
        """Whether the last step equals the best on this metric, and beats it on another set."""
        return _value(last, self.dataset, self.metric) == best["value"] and bool(
            self.outvoted(best, last)
        )

    def outvoted(self, best: ScoredStep, last: ScoredStep) -> list[str]:
        """The other sets on which the last step has a lower loss than the best."""
        others = (name for name in last["results"] if name != self.dataset)
        return [name for name in others if _value(last, name, "loss") < _value(best, name, "loss")]

    def admit(self, state: TrainState, results: Results, keep: int) -> bool:
        """Rank the current step. Returns whether it is among the best; a tie goes to the older."""
        value = results[self.dataset]["values"].get(self.metric, math.nan)
        entry: ScoredStep = {"step": state.step, "value": value, "results": results}
        if math.isfinite(value):
            ranked = sorted([*state.best, entry], key=lambda e: -self.sign * e["value"])
            state.best = ranked[:keep]
        steps = [each["step"] for each in state.best]
        state.stale = 0 if steps[:1] == [state.step] else state.stale + 1
        return state.step in steps


def _value(step: ScoredStep, dataset: str, metric: str) -> float:
    result = step["results"].get(dataset)
    return result["values"].get(metric, math.nan) if result else math.nan
