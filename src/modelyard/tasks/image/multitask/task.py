"""Routines on one backbone as a Task."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from modelyard.config.interval import Pace
from modelyard.console import log
from modelyard.data.splits import SPLITS
from modelyard.data.stream import Stream, TensorStream
from modelyard.engine.config import Config
from modelyard.engine.task import Evaluation, Update, Workbench
from modelyard.errors import InputError, counted
from modelyard.runs.schema import GalleryItem, Panel, Results
from modelyard.supplied import NO_DATA
from modelyard.tasks.image import heads
from modelyard.tasks.image.base import ImageTask
from modelyard.tasks.image.multitask import export, recipe
from modelyard.tasks.image.multitask.adopt import adopt
from modelyard.tasks.image.multitask.config import MultitaskConfig, as_multitask
from modelyard.tasks.image.multitask.model import MultitaskCard, MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.objective import StreamObjective
from modelyard.tasks.image.multitask.predict import RoutinePredictor
from modelyard.tasks.image.multitask.routines.base import Routine, RoutineContext
from modelyard.tasks.image.multitask.routines.contrastive import ContrastiveRoutine
from modelyard.tasks.image.multitask.routines.linear import ClassifyRoutine, LinearRoutine
from modelyard.tasks.image.multitask.routines.segment import SegmentRoutine
from modelyard.tasks.image.multitask.routines.streams import FLIP_ORDER, PairStream, RoutineStream
from modelyard.tasks.image.multitask.routines.tabular import MultilabelRoutine, RegressRoutine
from modelyard.tasks.image.multitask.sampler import RoutineSampler
from modelyard.tasks.image.panels import duplicate_panels
from modelyard.tasks.image.scoring import Imported, ScoredSet, only_val
from modelyard.tasks.image.trust.checks import ClassHead
from modelyard.vision.backbones import own
from modelyard.vision.config import AugmentConfig
from modelyard.vision.spec import has_draft
from modelyard.vision.transforms import EvalTransform

_KINDS: dict[str, type[Routine]] = {
    "classify": ClassifyRoutine,
    "multilabel": MultilabelRoutine,
    "regress": RegressRoutine,
    "segment": SegmentRoutine,
    "contrastive": ContrastiveRoutine,
}
_KEYS_IN_CARD = ("type", "threshold", "probe")
"""The keys of a routine's config that its card holds too."""


class MultitaskTask(ImageTask[MultitaskCard]):
    """Named routines, each with its data and head, that take turns or train jointly."""

    config_class = MultitaskConfig
    _predictor_class = RoutinePredictor
    prefixed: ClassVar[bool] = True
    """Whether losses, evaluations and messages carry their routine's name."""

    model: MultitaskModel
    _encoded: Mapping[str, Stream] = MappingProxyType({})
    """The held-out sets as features, once the backbone is known to stay as it is."""

    def _open_for_training(self, config: Config[Any], size: int) -> Config[Any]:
        config = recipe.without_steps_if_implied(config)
        config = config.fill(recipe.resolve_shapes(config, as_multitask(config.task), size))
        task = as_multitask(config.task)
        if any(each.type == "segment" for each in task.routines.values()):
            if task.transform:
                raise InputError("Masks cannot follow transform=. For segmentation, use augment.")
            if self._info.library == own.LIBRARY:
                raise InputError(
                    "Segmentation needs feature maps: name a task.model, not backbone=."
                )
        starts = [each.augment.start_size for each in task.routines.values() if each.augment]
        side = None if config.task.decode_size == "full" else config.task.decode_size
        shared = self._image_card(config, size, config.task.eval_crop, side, starts)
        projection = task.projection.model_dump() if task.projection else None
        self._card = {**shared, "projection": projection, "routines": []}
        self.routines = {name: self._open(task, name, each) for name, each in task.routines.items()}
        for name, routine in self.routines.items():
            self._card["routines"].append(routine.card)
            labels = routine.card["labels"]
            self._report_data(name, routine.splits, f", {counted(len(labels), 'output')}", labels)
        recipe.report_leaks(self.routines)
        config = recipe.resolve_tuning(config, self.routines, shared["backbone"])
        config = self._schedule(recipe.resolve_heads(config, self.routines), task)
        if config.task.solve_head and "val" in {split for _, split in self._sets().values()}:
            config = config.fill({"evaluation.final": "best"})  # in case fine-tuning does worse
        return config

    def _open_for_evaluation(self) -> None:
        task, cards = as_multitask(self.config.task), self._card["routines"]
        self.routines = {
            card["name"]: self._open(
                task, card["name"], task.routines[card["name"]], card, ("val", "test")
            )
            for card in cards
            if (data := task.routines[card["name"]].data).val or data.train != NO_DATA
        }

    def _open(
        self,
        task: MultitaskConfig,
        name: str,
        config: Any,
        card: RoutineCard | None = None,
        only: Collection[str] = SPLITS,
    ) -> Routine:
        spec = self._card["input"]
        context = RoutineContext(
            EvalTransform.of(spec),
            spec["decode_size"],
            self._feature_key,
            stratify=len(task.routines) == 1,
            private=self.private,
            draft=has_draft(spec),
            windows=self._windows,
        )
        try:
            return _KINDS[config.type](name, config, context, card, only)
        except InputError as error:
            if not self.prefixed:
                raise
            raise InputError(f"task.routines.{name}: {error}") from error

    def _batch_size(self, routine: Routine) -> int:
        return routine.config.batch_size or self.config.train.batch_size

    def _schedule(self, config: Config[Any], task: MultitaskConfig) -> Config[Any]:
        """Form the streams. Returns the config with their batch sizes and the run's length."""
        weights = {name: each.weight for name, each in task.routines.items() if each.weight}
        sizes = {
            name: task.routines[name].batch_size or config.train.batch_size for name in weights
        }
        counts = {name: len(self.routines[name].splits.sets["train"]) for name in weights}
        self.joint = task.training == "joint"
        self.groups = recipe.share_passes(self.routines, sizes, self.joint)
        config = recipe.resolve_steps(config, self.routines, self.groups, sizes, self.joint)
        first = next(iter(weights))
        self.steps = config.train.total_steps(Pace(sizes[first], counts[first]))
        self.sampler = RoutineSampler(task.sampler, weights, counts, config.seed, self.steps)
        self.terms = {}
        for name, group in self.groups.items():
            penalised = [name]
            if self.joint:  # A joint step has one L2 term, for all its streams.
                penalised = list(weights) if name == first else []
            objective = StreamObjective(
                self, group, sizes[name], self.joint, penalised, self.prefixed
            )
            self.terms[name] = objective.term()
        return config

    def build(self, load: bool) -> MultitaskModel:
        task, private = self.config.task, self.config.privacy is not None
        model = MultitaskModel(self._card, self.source if load else None, task.model.dropout)
        self._add_layers(model)
        model.freeze(task.tune, statistics=task.freeze_batchnorm is True)
        contrasts = any(isinstance(each, ContrastiveRoutine) for each in self.routines.values())
        if private or (task.freeze_batchnorm is True and not contrasts):
            model.fix_projection_statistics()
        for name, routine in self.routines.items():
            # A few noisy steps would not outgrow a random start.
            noisy = private and task.tune == "head" and not isinstance(routine, SegmentRoutine)
            if noisy or getattr(routine.config, "zero_init", False):
                for parameter in model.heads[name].parameters():
                    nn.init.zeros_(parameter)
        return model

    def shard_units(self) -> list[str]:
        return [name for name in super().shard_units() if name.startswith("backbone.")]

    def _adopt_heads(
        self, card: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return adopt(self._card, as_multitask(self.config.task).init_modules, card, tensors)

    def _class_heads(self) -> list[ClassHead]:
        return [
            ClassHead(name, f"heads.{name}", name, each.splits, each.config.data.on_error == "skip")
            for name, each in self.routines.items()
            if each.config.type == "classify"
        ]

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        if fresh and self.config.task.head != "logistic":
            chosen = {name: self._choose_head(bench, each) for name, each in self.routines.items()}
            heads.install(bench, self.model, self._card, chosen, prefix="heads.")
        elif fresh and self.config.task.solve_head:
            solved = {
                f"heads.{name}.{key}": tensor
                for name, routine in self.routines.items()
                for key, tensor in routine.solve(
                    self.model, bench, self.config.task.head_l2
                ).items()
            }
            bench.assign(solved)
        if self.config.task.head != "logistic":
            self._encoded = {
                name: self._encode(bench, *each) for name, each in self._sets().items()
            }
        self._trust.audit(bench, fresh)

    def _encode(self, bench: Workbench, routine: Routine, split: str) -> Stream:
        """A held-out set's features, computed as `predict` will compute them, and its targets."""
        assert isinstance(routine, LinearRoutine)
        stream = RoutineStream([routine], split)
        rows = self._encode_images(bench, f"{routine.name} {split}", stream, stream.images, True)
        columns = {routine.key: routine.targets[split], "index": torch.arange(len(stream))}
        return TensorStream(**rows, **columns)

    def _choose_head(self, bench: Workbench, routine: Routine) -> heads.Chosen:
        assert isinstance(routine, LinearRoutine)
        stream, task = RoutineStream([routine], "train"), self.config.task
        rows = self._encode_images(bench, routine.name, stream, stream.images)
        name = routine.name if self.prefixed else None
        chosen = heads.choose(bench, task, self.model, stream.images, rows, routine.to_fit, name)
        self._trust.remember(routine.name, chosen)
        return chosen.weighted(routine.class_weights)

    def streams(self) -> Mapping[str, Stream]:
        streams = {}
        for name, group in self.groups.items():
            kind = PairStream if isinstance(group[0], ContrastiveRoutine) else RoutineStream
            transform = None
            usual = AugmentConfig() if self.config.task.transform else None
            if config := recipe.augment_of(group) or usual:
                draws = self._draws()[name] if config.start_size else self.steps
                transform = self._train_transform(config, draws, flip_order=FLIP_ORDER)
            streams[name] = kind(group, "train", transform)
        return streams

    def _draws(self) -> Counter[str]:
        """How many batches each stream gives over the scheduled steps."""
        return Counter(term.stream for n in range(self.steps) for term in self.plan(n)[0].terms)

    def plan(self, step: int) -> Sequence[Update]:
        if self.joint:
            return [Update("main", list(self.terms.values()), total="loss")]
        return [Update("main", [self.terms[self.sampler.draw(step)]])]

    def _sets(self) -> dict[str, tuple[Routine, str]]:
        """Each held-out split, by the name of its evaluation."""
        return {
            called if self.prefixed else split: (routine, split)
            for name, routine in self.routines.items()
            for split, called in (("val", name), ("test", f"{name}_test"))
            if split in routine.splits.sets
        }

    def evaluations(self) -> Mapping[str, Evaluation]:
        sets = self._sets().items()
        return {name: self._evaluation(*each, self._encoded.get(name)) for name, each in sets}

    def _evaluation(self, routine: Routine, split: str, stream: Stream | None = None) -> Evaluation:
        size, steps = (
            routine.config.eval_batch_size or self._batch_size(routine),
            routine.config.eval_steps,
        )
        share = math.ceil(size / self.runtime.world_size)
        share = min(share, self.config.train.micro_limit or share)
        return Evaluation(
            stream or routine.held_out(split),
            lambda batch: routine.score(self.model, batch, split),
            test=split == "test",
            limit=steps * size if steps and split == "val" else None,
            # A contrastive score depends on its batch, so ranks take turns at whole ones.
            batch_size=size if isinstance(routine, ContrastiveRoutine) else share,
        )

    def evaluation_on(self, data: str, routine: str | None) -> Evaluation:
        name = routine or (next(iter(self.routines)) if len(self.routines) == 1 else None)
        if name not in self.routines:
            raise InputError(f"evaluation.sets: set routine to one of {', '.join(self.routines)}")
        own = self.routines[name]
        changes = {"val_count": None} if hasattr(own.config.data, "val_count") else {}
        config = own.config.replace(data=own.config.data.replace(val=data, **changes))
        task = as_multitask(self.config.task)
        return self._evaluation(self._open(task, name, config, own.card, ("val",)), "val")

    def fingerprint(self) -> dict[str, Any]:
        # The order decides the initial weights and the draws, and a config's keys have none.
        found = {name: routine.fingerprint() for name, routine in self.routines.items()}
        return {"order": list(found), "routines": found}

    def records(self) -> Iterable[Mapping[str, str]]:
        for name, routine in self.routines.items():
            yield from ({"routine": name, **row} for row in routine.splits.records())

    def share_samples(self, a: str, b: str) -> bool:
        ours, theirs = (self.routines[name].splits.sets["train"].digests for name in (a, b))
        return ours is None or theirs is None or bool(np.isin(ours, theirs).any())

    def previews(self, results: Results) -> list[GalleryItem]:
        sets = [(*each, results[name]) for name, each in self._sets().items() if name in results]
        return [item for routine, split, result in sets for item in routine.previews(result, split)]

    def panels(self, results: Results) -> list[Panel]:
        panels = [self._shares()] if len(self.routines) > 1 and not self._trained else []
        for name, (routine, split) in self._sets().items():
            if name in results:
                panels += routine.panels(name, results[name], split, self._explainer(routine.name))
        for name, routine in self.routines.items():
            copies = duplicate_panels(routine.splits.duplicates, name if self.prefixed else "")
            panels += self._trust.panels(name) or copies
        return panels

    def _scored_set(self, name: str) -> ScoredSet:
        routine, split = self._sets()[name]
        classes = routine.card["labels"] if routine.config.type == "classify" else ()
        within = routine.name if self.prefixed else None
        return ScoredSet(routine.splits.sets[split], routine.config.data, classes, within)

    @classmethod
    def _scoring_keys(
        cls, card: MultitaskCard, stored: Mapping[str, Any], data: str | None, routine: str | None
    ) -> dict[str, Any]:
        cards = {each["name"]: each for each in card["routines"]}
        routine = routine or (next(iter(cards)) if len(cards) == 1 else None)
        if (data or routine) and routine not in cards:
            raise InputError(f"Say whose data it is, with --routine: {', '.join(cards)}.")

        def keys(name: str, own: Mapping[str, Any]) -> dict[str, Any]:
            known = {key: value for key, value in cards[name].items() if key in _KEYS_IN_CARD}
            val = data if name == routine else None
            return known | dict(own) | {"data": only_val(own.get("data"), val)}

        if not cls.prefixed:
            return {"tune": "full"} | keys(next(iter(cards)), stored)
        routines = {
            name: keys(name, stored.get("routines", {}).get(name, {})) | {"eval_steps": None}
            for name in cards
        }
        return {"tune": "full", **stored, "routines": routines}

    def _imported(self, path: Path) -> nn.Module:
        for name, routine in list(self.routines.items()):
            if isinstance(routine, ContrastiveRoutine):
                reason = f"{name} cannot be scored from ONNX, which holds no projection head."
                if len(self.routines) == 1:
                    raise InputError(reason)
                log.warning(reason)
                del self.routines[name]
        cards = {each["name"]: each for each in self._card["routines"] if each.get("probe", True)}
        return Imported(self._runner(self._card, path, self.config.runtime.device), cards)

    def _shares(self) -> Panel:
        drawn = self._draws()
        taken = {each.name: drawn[name] for name, group in self.groups.items() for each in group}
        rows = []
        for name, routine in self.routines.items():
            steps, config = taken.get(name, 0), routine.config
            share, samples = f"{steps / max(1, self.steps):.1%}", steps * self._batch_size(routine)
            rows.append([name, config.type, config.weight, steps, share, samples])
        title = f"Routines, over the {self.steps:,} scheduled steps"
        columns = ["routine", "type", "weight", "steps", "share", "samples"]
        return {"type": "table", "title": title, "columns": columns, "rows": rows}

    @classmethod
    def _restored(cls, card: MultitaskCard, tensors: dict[str, Tensor]) -> MultitaskModel:
        return export.restore(card, tensors)

    @classmethod
    def export(
        cls, card: MultitaskCard, tensors: dict[str, Tensor], folder: Path, format: str
    ) -> None:
        if format != "onnx":
            raise InputError(f"the task {card['task']} can be exported as safetensors or onnx")
        export.to_onnx(card, tensors, folder)

    @classmethod
    def _outputs(cls, card: MultitaskCard) -> dict[str, list[str]]:
        return {f"Outputs of {each['name']}": each["labels"] for each in card["routines"]}


class SingleRoutineTask(MultitaskTask):
    """One routine, configured flat and named as a classifier's run is."""

    prefixed = False
