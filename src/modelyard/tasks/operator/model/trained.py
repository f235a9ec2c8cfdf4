"""Opens trained operators: runs, exports, and pOps' checkpoints."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from modelyard import hub
from modelyard.errors import InputError
from modelyard.runs.weights import CARD_FILE, BaseCard, read_card, read_weights
from modelyard.tasks.operator.config import EncoderConfig, OperatorSourceConfig, SamplingConfig
from modelyard.tasks.operator.model import diffusion, files
from modelyard.tasks.operator.model.encoder import FrozenEncoder
from modelyard.tasks.operator.model.prior import Prior, PriorShape
from modelyard.tasks.operator.modes import MODES, TEXT


class OperatorCard(BaseCard, total=False):
    """What an operator stores with its weights. pOps' own checkpoints lack some of it."""

    mode: str
    slots: list[str]
    encoder: dict[str, Any]
    prior: dict[str, int]
    base: dict[str, Any] | None
    """The `name`, `revision` and `digest` of the prior that was tuned."""
    borrowed: bool
    """Whether frozen weights are loaded from that base instead of being saved."""
    sampling: dict[str, Any]
    held_out: str | None


@dataclass(frozen=True, eq=False)
class TrainedOperator:
    """A prior with its encoder, ready to sample."""

    card: OperatorCard
    prior: Prior
    encoder: FrozenEncoder

    @property
    def slots(self) -> list[str]:
        return self.card["slots"]

    @torch.no_grad()
    def apply(
        self,
        images: list[Tensor | None],
        text: str | None,
        seed: int,
        guidance: float,
        steps: int | None,
    ) -> Tensor:
        """Sample a result from the inputs' embeddings. None stands for a dropped input."""
        prior, device = self.prior, self.prior.clip_mean.device
        rows = torch.stack([prior.clip_mean[0] if each is None else each for each in images])
        kept = torch.tensor([[each is not None for each in (*images, text)]], device=device)
        texts = [self.encoder.text(text or "", device)[0]] if TEXT in self.slots else []
        conditions, mask = prior.conditions(prior.standardise(rows)[None], kept, texts)
        path = diffusion.path(steps or self.card["sampling"]["steps"], rows.shape[1], seed)
        scale = torch.tensor([float(guidance)])
        result = diffusion.sample(
            prior, conditions, mask, path[None].to(device), scale, emphasis_of(self.card)
        )
        return prior.restore(result)[0]


class ModelCache:
    """Loads operators onto one device, and shares their encoders and base priors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._encoders: dict[str, FrozenEncoder] = {}
        self._bases: dict[str, dict[str, Tensor]] = {}

    def open(self, name: str, source: OperatorSourceConfig) -> TrainedOperator:
        path = Path(source.path)
        if source.repo and not path.is_absolute():
            advice = f"With a downloaded {files.LEARNED}, add --operator {name}=FILE."
            with hub.explained(name, source.repo, advice):
                path = hub.fetch_file(source.repo, source.path)
        if (path / files.LEARNED).is_file():
            path /= files.LEARNED
        if path.suffix == ".pth":
            return self._from_pops(name, path, source)
        weights = read_weights(path)
        if weights.card.get("task") != "operator":
            raise InputError(f"{path} is not a trained operator")
        return self.restore(cast(OperatorCard, weights.card), weights.tensors)

    def reopen(self, card: OperatorCard, weights: dict[str, Tensor] | Path) -> TrainedOperator:
        """Load an operator from a run's tensors, or from the folder of a `pops` export."""
        if isinstance(weights, Path):
            source = OperatorSourceConfig(path=str(weights))
            return self._from_pops("", weights / files.LEARNED, source)
        return self.restore(card, weights)

    def _from_pops(self, name: str, path: Path, source: OperatorSourceConfig) -> TrainedOperator:
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        card, base = OperatorCard(), source.base
        if path.with_name(CARD_FILE).is_file():  # an export of ours
            card = cast(OperatorCard, read_card(path.parent))
            own = path.with_name("prior").is_dir()
            base = card["base"]["name"] if card["base"] and not own else str(path.parent)
        part = hub.find(base, "prior", (card.get("base") or {}).get("revision"))
        shape = files.shape_of(part)
        if not card:
            mode = source.mode or {"texturing": "texture"}.get(name, name)
            rules = MODES[mode] if mode in MODES and mode != "table" else None
            encoder = FrozenEncoder(EncoderConfig.model_construct(name=base))
            require_same_width(shape, encoder)
            card = {
                "slots": list(rules.slots) if rules else ["a", "b"],
                "encoder": encoder.card(),
                "sampling": SamplingConfig(guidance=rules.guidance if rules else 1).model_dump(),
            }
        tensors = files.read_learned(path, files.read_base(part), shape)
        return self.restore(card | {"prior": asdict(shape), "borrowed": False}, tensors)

    def whole(self, card: OperatorCard, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A run's tensors, completed with the frozen ones from its base."""
        own = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        if not (card["borrowed"] and (base := card["base"])):
            return own
        if base["digest"] not in self._bases:
            stored = files.read_base(base_of(card))
            self._bases[base["digest"]] = {k: v.to(self.device) for k, v in stored.items()}
        return self._bases[base["digest"]] | own

    def restore(self, card: OperatorCard, tensors: Mapping[str, Tensor]) -> TrainedOperator:
        with torch.device("meta"):
            prior = Prior(PriorShape(**card["prior"]))
        try:
            prior.load_state_dict(self.whole(card, tensors), assign=True)
        except RuntimeError as error:
            raise InputError(f"the weights do not fit their own card: {error}") from error
        key = json.dumps(card["encoder"], sort_keys=True)
        if key not in self._encoders:
            self._encoders[key] = FrozenEncoder.of(card["encoder"])
        return TrainedOperator(card, prior.eval(), self._encoders[key])


def emphasis_of(card: OperatorCard) -> dict[int, float]:
    scales = card["sampling"].get("emphasis", {})
    return {n: scales[slot] for n, slot in enumerate(card["slots"]) if slot in scales}


def base_of(card: OperatorCard) -> hub.ModelFiles:
    base = card["base"]
    assert base
    part = hub.find(base["name"], "prior", base["revision"])
    if part.digest() != base["digest"]:
        raise InputError(f"{base['name']} no longer holds the prior that the run was tuned from")
    return part


def require_same_width(shape: PriorShape, encoder: FrozenEncoder) -> None:
    if shape.embedding != encoder.width:
        raise InputError(
            f"the prior takes embeddings of {shape.embedding} numbers, and {encoder.config.name} "
            f"makes {encoder.width}. Name the prior's own encoder, or train a new prior."
        )
