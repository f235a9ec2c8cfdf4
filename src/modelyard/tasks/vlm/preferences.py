"""Learning from preferences: DPO and its relatives on ranked pairs, and KTO on labelled replies."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import softplus

from modelyard.data.stream import Batch, Stream
from modelyard.engine.device.transfer import to_device
from modelyard.engine.features import digest_tensors
from modelyard.engine.task import Losses, SurveyedTerm, Term, Workbench
from modelyard.errors import InputError, ModelyardError
from modelyard.runs.table import read_csv
from modelyard.tasks.vlm.config import PreferenceConfig
from modelyard.tasks.vlm.data.streams import TokenisedStream, real_rows
from modelyard.tasks.vlm.model import VlmModel
from modelyard.tasks.vlm.objective import Objective
from modelyard.tasks.vlm.runners.base import NOTHING, Media
from modelyard.tasks.vlm.text.tokens import Example

_TABLE = "reference"


def _key(example: Example) -> str:
    return xxhash.xxh3_128_hexdigest(example.dumps().encode())


def _from_rows(rows: Iterable[Mapping[str, str]]) -> dict[str, float]:
    return {row["tokens"]: float(row["log_probability"]) for row in rows}


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [int(example.labelled.sum()) for example in examples]


def _count(batch: Batch) -> float:
    return len(real_rows(batch))


def pair_losses(config: PreferenceConfig, logs: Tensor, ratios: Tensor, lengths: Tensor) -> Tensor:
    """From [pairs, 2], the chosen reply first, to a loss for each pair.

    `logs` are the replies' summed log-probabilities, and `ratios` those less the reference's.
    """
    beta, means = config.beta, logs / lengths
    match config.loss:
        case "sigmoid":
            lead, doubt = beta * _lead(ratios), config.label_smoothing
            losses = (1 - doubt) * softplus(-lead) + doubt * softplus(lead)
        case "hinge":
            losses = (1 - beta * _lead(ratios)).relu()
        case "ipo":
            losses = (_lead(ratios / lengths) - 1 / (2 * beta)).square()
        case "orpo":
            # A reply that is certain would have infinite odds.
            log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()
            losses = beta * softplus(-_lead(log_odds)) - means[:, 0]
        case "simpo":
            losses = softplus(config.margin - beta * _lead(means))
    return losses - config.sft_weight * means[:, 0]


def _lead(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


class PreferenceObjective(Objective):
    """Scores whole replies. The reference is the model before step 1, which scores each once."""

    def __init__(self, vlm_model: VlmModel) -> None:
        super().__init__(vlm_model)
        self.config = self.task.preference
        self._reference: dict[str, float] | None = None
        self._start: str | None = None
        """A hash of the weights of `init_from`, which has a row of its own in the table."""

    def starts_from(self, tensors: Mapping[str, Tensor]) -> None:
        if not self.task.has_reference:
            return
        self._start = digest_tensors(dict(sorted(tensors.items())))
        if self._reference and self._start not in self._reference:
            raise InputError(
                "init_from is no longer the model that this run began with, against which new "
                "preferences are scored. Restore it, or score plain conversations."
            )

    def recall(self, run: Path, streams: Iterable[TokenisedStream]) -> bool:
        if not self.task.has_reference:
            return True
        if not (file := run / f"{_TABLE}.csv").is_file():
            return False
        self._reference = known = _from_rows(read_csv(file))
        rows = (stream.examples(index) for stream in streams for index in range(len(stream)))
        return all(_key(example) in known for row in rows for example in row)

    def prepare(self, bench: Workbench, streams: Mapping[str, Stream], fresh: bool) -> None:
        if not self.task.has_reference:
            return
        if not fresh:
            self._reference = _from_rows(bench._read_table(_TABLE))
            return
        found: dict[str, float] = {}
        for name, stream in streams.items():
            title = f"the reference on {name}"
            table = bench.encode(title, stream, self._reference_rows, module=None, key=None)
            if not table["weight"].all():
                raise InputError(
                    "The reference must score every record, but those named above can no longer "
                    "be read. Run the command again, which checks them anew."
                )
            keys = (bytes(key).hex() for key in table["keys"].flatten(0, 1).tolist())
            found |= zip(keys, table["logs"].flatten().tolist(), strict=True)
        found |= {self._start: 0} if self._start else {}
        bench._write_table(_TABLE, ({"tokens": k, "log_probability": v} for k, v in found.items()))
        self._reference = found

    def _reference_rows(self, batch: Batch) -> dict[str, Tensor]:
        """Each row has two examples. Padding and unreadable rows get zeros."""
        examples, real = [each for row in real_rows(batch) for each in row], batch["weight"] > 0
        logs, keys = torch.zeros(len(real), 2), torch.zeros(len(real), 2, 16, dtype=torch.uint8)
        logs[real] = self._log_probabilities(examples, batch["media"]).cpu().view(-1, 2)
        digests = [list(bytes.fromhex(_key(example))) for example in examples]
        keys[real] = torch.tensor(digests, dtype=torch.uint8).view(-1, 2, 16)
        return {"logs": logs, "keys": keys}

    def _log_probabilities(self, examples: Sequence[Example], media: Media) -> Tensor:
        """The sum over each example's labelled tokens."""
        runner = self.vlm_model.runner
        runner.model.eval()  # Dropout would set the model apart from its reference.
        losses, _ = runner.token_losses([[each] for each in examples or [NOTHING]], media)
        if not examples:
            return losses  # It is empty, and keeps this rank in the backward pass.
        return -torch.stack([part.sum() for part in losses.split(_lengths(examples))])

    def _ratios(self, examples: Sequence[Example], logs: Tensor) -> Tensor:
        """The log-probabilities less the reference's."""
        if self._reference is None:  # In a trial, the model is still its own reference.
            return logs - logs.detach()
        try:
            known = [self._reference[_key(example)] for example in examples]
        except KeyError:
            raise ModelyardError(
                f"the run's {_TABLE}.csv lacks a record. It is damaged, or the tokenizer has "
                "changed. Restore it, or start a new run with init_from."
            ) from None
        return logs - to_device(known, logs.device, logs.dtype)


class PairObjective(PreferenceObjective):
    """The stage dpo. A row holds the chosen example and the rejected one."""

    def term(self) -> Term:
        logged = ("accuracy", "chosen_reward", "rejected_reward", "margin")
        return Term("train", self.score, {"loss": 1} | dict.fromkeys(logged, 0), _count)

    def score(self, batch: Batch) -> Losses:
        examples = [example for row in real_rows(batch) for example in row]
        logs = self._log_probabilities(examples, batch["media"])
        ratios, logs = self._ratios(examples, logs).view(-1, 2), logs.view(-1, 2)
        lengths = to_device(_lengths(examples), logs.device, logs.dtype).view(-1, 2)
        rewards = self.config.beta * (ratios if self.task.has_reference else logs).detach()
        if self.config.loss not in ("sigmoid", "hinge"):
            rewards = rewards / lengths
        values = {
            "loss": pair_losses(self.config, logs, ratios, lengths),
            "accuracy": (_lead(rewards) > 0).float(),
            "chosen_reward": rewards[:, 0],
            "rejected_reward": rewards[:, 1],
            "margin": _lead(rewards),
        }
        return {name: (each.sum(), len(each)) for name, each in values.items()}


class KtoObjective(PreferenceObjective):
    """The stage kto. A row holds a record's example, and its prompt with another's reply."""

    def term(self) -> Term:
        weights = {"loss": 1, "desirable_reward": 0, "undesirable_reward": 0, "kl": 0}
        return SurveyedTerm("train", self._loss, weights, self._counts, survey=self._drift)

    @staticmethod
    def _labels(batch: Batch) -> list[bool]:
        pairs = zip(batch["desirable"], batch["weight"], strict=True)
        return [desirable for desirable, real in pairs if real]

    def _counts(self, batch: Batch) -> dict[str, float]:
        good, total = sum(self._labels(batch)), _count(batch)
        sides = {"desirable_reward": good, "undesirable_reward": total - good}
        return {"loss": total, "kl": total} | sides

    def _side(self, batch: Batch, side: int) -> Tensor:
        examples = [row[side] for row in real_rows(batch)]
        return self._ratios(examples, self._log_probabilities(examples, batch["media"]))

    def _drift(self, batch: Batch) -> Losses:
        """How far the model has moved from its reference, on replies to other prompts."""
        ratios = self._side(batch, 1)
        return {"kl": (ratios.sum(), len(ratios))}

    def _loss(self, batch: Batch) -> Losses:
        config, baseline, counts = self.config, max(batch["kl"], 0), self._counts(batch)
        ratios = self._side(batch, 0)
        good = to_device(self._labels(batch), ratios.device, torch.bool)
        lead, rewards = config.beta * (ratios - baseline), config.beta * ratios.detach()
        losses = torch.where(
            good,
            config.desirable_weight * (-lead).sigmoid(),
            config.undesirable_weight * lead.sigmoid(),
        )
        values = {
            "loss": losses,
            "desirable_reward": rewards * good,
            "undesirable_reward": rewards * ~good,
            "kl": torch.full_like(rewards, baseline),
        }
        return {name: (each.sum(), counts[name]) for name, each in values.items()}

    def score(self, batch: Batch) -> Losses:
        """With a baseline of 0, so that no score depends on how the set is divided."""
        losses = dict(self._loss(batch | {"kl": 0}))
        del losses["kl"]
        return losses
