"""Fine-tuning a vision-language or language model as a Task."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from modelyard.console import log
from modelyard.data.splits import require_same_split
from modelyard.data.stream import Batch, Stream
from modelyard.engine.config import Config, Precision
from modelyard.engine.device import hardware
from modelyard.engine.task import Evaluation, Predictor, Splitter, Task, Update, Workbench
from modelyard.errors import InputError, counted
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.schema import Panel, Results
from modelyard.runs.weights import Weights
from modelyard.tasks.vlm import export, panels, recipe
from modelyard.tasks.vlm.answers import Answers, answer_rows, warn_without_json
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.data import packing, streams
from modelyard.tasks.vlm.data.corpus import Corpus
from modelyard.tasks.vlm.model import VlmCard, VlmModel, settings_of
from modelyard.tasks.vlm.objective import Objective, RewardObjective, TextObjective
from modelyard.tasks.vlm.predict import VlmPredictor
from modelyard.tasks.vlm.preferences import KtoObjective, PairObjective
from modelyard.tasks.vlm.quantization.layers import weight_count
from modelyard.tasks.vlm.records.sets import fitting_layout, layout_of, open_train, open_val
from modelyard.tasks.vlm.records.views import Records
from modelyard.tasks.vlm.runners.generation import Decoding
from modelyard.tasks.vlm.tuning import PISSA_START, is_added, require_lora_alone
from modelyard.text import read_text

_NOT_AS_SCORED = (
    "None: the run scored other weights, since these are rounded or its base was quantised. "
    "`modelyard eval` scores an export."
)
_OBJECTIVES: dict[str, type[Objective]] = {
    "sft": TextObjective,
    "pretrain": TextObjective,
    "rm": RewardObjective,
    "dpo": PairObjective,
    "kto": KtoObjective,
}


class VlmTask(Task[VlmCard]):
    """Fine-tunes a transformers model on conversations, plain text or preferences."""

    config_class = VlmConfig
    host_keys = ("weight",)
    config: Config[VlmConfig]

    def __init__(self, config: Config[VlmConfig], card: VlmCard | None = None) -> None:
        config = recipe.before_data(config)
        task, seed = config.task, config.seed
        template = read_text(Path(task.chat_template)) if task.chat_template and not card else None
        self.vlm_model = VlmModel(task, card or {"chat_template": template})
        self.encoder, self.media_loader = self.vlm_model.encoder, self.vlm_model.media_loader
        config = config.replace(task=self.vlm_model.task)
        self._objective = _OBJECTIVES[task.stage](self.vlm_model)
        self._further: dict[str, streams.TokenisedStream] = {}
        self._scored_in = card and card.get("precision")
        self._is_eval, self._warned_of_length = card is not None, False
        self.corpora: dict[str, Corpus] = {}
        if card is None:
            self._records, val = open_train(task.data, task.purpose, seed)
            self._train, typical_length = self._training_rows(config.task, self._records)
            config = recipe.for_data(config, len(self._train), typical_length)
        else:
            val = open_val(task.data, task.purpose, seed)
        self.config = config
        first = (task.data.val or task.data.train)[0]
        self._layout = card["layout"] if card else layout_of(first, task.purpose)
        self._held_out = val.fingerprint() if val else None
        if card and not task.data.val and not card.get("pretrained"):
            require_same_split(self._held_out, card["held_out"])
        if val:
            self.corpora["val"] = self._corpus("val", val)
        counts = [f"{len(corpus):,} {name}" for name, corpus in self.corpora.items()]
        log.info(f"data: {', '.join(counts) or 'streamed'} records; model: {task.model.name}")
        if card is None:
            self._warn_of_thin_data()

    def _warn_of_thin_data(self) -> None:
        if self.config.task.stage == "kto" and len({r.desirable for r in self._records}) == 1:
            log.warning("every training record has the same label, but KTO needs both kinds.")
        if not self.corpora.get("val") and self.config.task.data.val_fraction == "auto":
            log.warning(
                "there is no validation data, so nothing will show whether the model improves. "
                "Set task.data.val or task.data.val_fraction."
            )

    def _corpus(self, name: str, records: Records) -> Corpus:
        """Held-out records are never packed, so each is truncated and scored alone."""
        return Corpus(name, records, self.encoder.unpacked())

    def _unpacked(self, corpus: Corpus) -> streams.TokenisedStream:
        if self.vlm_model.task.stage != "kto":
            return streams.TokenisedStream(self.encoder, self.media_loader, corpus)
        return streams.LabelledStream(self.encoder, self.media_loader, corpus)

    def _training_rows(self, task: VlmConfig, records: Records) -> tuple[streams.RowStream, int]:
        """The training stream, and the tokens in a typical row of it."""
        rows = self.encoder, self.media_loader
        if records.streaming:
            lazy = streams.LazyStream if task.packing == "none" else streams.PackedLazyStream
            return lazy(*rows, records), task.max_length
        corpus = self.corpora["train"] = Corpus("train", records, self.encoder)
        if task.packing == "none":
            return self._unpacked(corpus), int(corpus.lengths.mean())
        if task.packing == "joined" and task.stage == "pretrain":
            return streams.BlockStream(*rows, corpus), task.max_length
        plan = packing.pack(corpus.lengths.tolist(), task.max_length, task.pack_window)
        return streams.TokenisedStream(*rows, corpus, plan), task.max_length

    def build(self, load: bool) -> nn.Module:
        runtime, parallel = self.runtime, self.config.runtime.parallel
        sharded = parallel.type != "ddp" and runtime.world_size > 1
        own_units = sharded and bool(parallel.units)
        model = self.vlm_model.build(
            load, runtime.device, runtime.precision, sharded, own_units=own_units
        )
        if load and self.vlm_model.adapter:
            require_lora_alone(self.vlm_model.adapter, model)
        sizes = [(weight_count(each), each.requires_grad) for each in model.parameters()]
        if not (trained := sum(size for size, free in sizes if free)):
            raise InputError("task.freeze leaves nothing to train")
        if not self._is_eval:
            log.info(f"{trained:,} of {sum(size for size, _ in sizes):,} parameters are trained")
        return model

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.config.task.lora and not all(map(is_added, tensors)):
            raise InputError(
                "init_from holds a whole model, and a run with adapters never saves its base. "
                "Export it with --format hf, and name that folder in task.model."
            )
        lora = self.config.task.lora
        if lora and not lora.pissa and any(f".{PISSA_START}." in name for name in tensors):
            raise InputError("init_from was trained with PiSSA. Set task.lora.init=pissa as well.")
        if card.get("task") == "vlm" and (differing := self.vlm_model.differences(card)):
            log.warning(
                f"init_from was trained with another {' and '.join(differing)}, so this run does "
                "not start as that one ended."
            )
        self._objective.starts_from(tensors)
        return tensors

    def borrowed(self, model: nn.Module) -> Collection[str]:
        return self.vlm_model.borrowed(model)

    def unsharded(self) -> Collection[str]:
        return self.vlm_model.runner.unsharded()

    def _splitter(self) -> Splitter:
        return self.vlm_model.runner

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        if not fresh and not self.config.task.lora:
            self.vlm_model.runner.weights_changed()
        sets = {} if self._is_eval else {"train": self._train}
        self._objective.prepare(bench, sets | self._scored_streams(), fresh)

    def _scored_streams(self) -> dict[str, streams.TokenisedStream]:
        val = {"val": self._unpacked(self.corpora["val"])} if "val" in self.corpora else {}
        return val | self._further

    def _needs_start(self, run: Path) -> bool:
        for each in self.config.evaluation.sets.values():
            self.evaluation_on(each.data, each.routine)
        covered = self._objective.recall(run, self._scored_streams().values())
        other_rounding = self.runtime.precision != self._scored_in
        return not covered or (self.config.task.has_reference and other_rounding)

    def streams(self) -> Mapping[str, Stream]:
        return {"train": self._train}

    def plan(self, step: int) -> Sequence[Update]:
        return [Update("main", [self._objective.term()])]

    def evaluations(self) -> Mapping[str, Evaluation]:
        if "val" not in self.corpora:
            return {}
        task, answers = self.config.task, self.config.task.answers
        before = not answers or answers.before
        stream = self._unpacked(self.corpora["val"])
        sets = {
            "val": Evaluation(
                stream, self._objective.score, before=before and not task.has_reference
            )
        }
        if answers and task.stage not in ("pretrain", "rm") and len(self._questions):
            questions = streams.QuestionStream(self.encoder, self.media_loader, self._questions)
            sets["answers"] = Evaluation(
                questions, self._answer, test=not self._is_eval, before=before, limit=answers.limit
            )
        return sets

    @cached_property
    def _questions(self) -> Records:
        """The validation records whose replies are right answers."""
        records, task = self.corpora["val"].records, self.config.task
        if task.stage == "kto":
            records = records.select([n for n, record in enumerate(records) if record.desirable])
        if task.answers and "json_fields" in task.answers.metrics:
            warn_without_json(truth for record in records for truth in streams.truths_of(record))
        return records

    def _answer(self, batch: Batch) -> Answers:
        config = self.config.task.answers
        assert config
        prompts = [prompt for (prompt,) in batch["rows"]]
        truths = self.encoder.tokenizer([each[0] for each in batch["truths"]], verbose=False)
        if (
            max(map(len, truths["input_ids"])) > config.max_new_tokens
            and not self._warned_of_length
        ):
            self._warned_of_length = True
            log.warning(
                "some right answers are longer than task.answers.max_new_tokens, "
                f"{config.max_new_tokens}, at which the model's are cut off. Raise it."
            )
        greedy = itertools.repeat(Decoding(config.max_new_tokens))
        answers = self.vlm_model.answer(prompts, batch["media"], greedy)
        answered = zip(batch["index"], answers, batch["truths"], strict=True)
        real = itertools.compress(answered, batch["weight"])
        return Answers(real, config.metrics, keep_all=self._is_eval)

    def evaluation_on(self, data: str, routine: str | None) -> Evaluation:
        if routine:
            raise InputError("evaluation.sets: the task vlm has no routines")
        if data not in self._further:
            task = self.config.task
            section = task.data.replace(val={"path": data, **self._layout})
            records = open_val(section, task.purpose, self.config.seed)
            assert records
            self._further[data] = self._unpacked(self._corpus(Path(data).name, records))
        return Evaluation(self._further[data], self._objective.score)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "train": {"count": len(self._train), "digest": self._records.fingerprint()},
            "val": {"digest": self._held_out},
            "template": self.encoder.template.digest(),
        }

    def card(self) -> VlmCard:
        return self.vlm_model.card() | {"held_out": self._held_out, "layout": self._layout}

    def describe(self) -> str:
        lines = [panels.lengths(corpus) for corpus in self.corpora.values()]
        if self.config.task.packing != "none" and "train" in self.corpora:
            room = len(self._train) * self.config.task.max_length
            share = min(1, self.corpora["train"].lengths.sum() / room)
            lines.append(f"packed into {counted(len(self._train), 'row')}, {share:.0%} full")
        rows = (self._train.load(index, 0)["rows"] for index in range(len(self._train)))
        for example in next(filter(None, rows), [])[:1]:
            lines.append("a training sample, with what is learnt in [[ ]]:")
            lines.append(panels.marked(example, self.encoder.tokenizer))
        return "\n".join(lines)

    def panels(self, results: Results) -> list[Panel]:
        if "answers" not in results:
            return []
        return panels.panels(results["answers"], self._questions, self.encoder.media_processor)

    def _sample_rows(
        self, sets: Results, weights: Weights | Path
    ) -> Iterable[dict[str, Any]] | None:
        if "answers" not in sets or not self.config.task.answers:
            return None
        return answer_rows(sets["answers"], self._questions, self.config.task.answers.metrics)

    @classmethod
    def _scoring_keys(
        cls, card: VlmCard, stored: Mapping[str, Any], data: str | None, routine: str | None
    ) -> dict[str, Any]:
        if routine:
            raise InputError("--routine is for a multitask run.")
        keys = dict(stored or card["settings"] | {"data": {"train": "unused"}})
        purpose, layout = settings_of(card).purpose, card["layout"]
        if keys["stage"] in ("dpo", "kto"):
            has_preferences = bool(data and fitting_layout(data, purpose, layout) is not None)
            if has_preferences and not stored and settings_of(card).has_reference:
                raise InputError(
                    f"{data} holds preferences, which are scored against the model that the run "
                    "began with. Give the run, or conversations."
                )
            if not has_preferences:
                log.info("Scoring the data as plain conversations, since it holds no preferences.")
                keys, purpose = keys | {"stage": "sft", "preference": {}}, "sft"
        if data is not None:
            val = {"path": data, **(fitting_layout(data, purpose, layout) or {})}
            keys["data"] = {**keys["data"], "val": val}
            keys["answers"] = {**(keys["answers"] or {}), "limit": None}
        return keys

    @classmethod
    def _read_export(
        cls, section: VlmConfig, card: VlmCard, path: Path
    ) -> tuple[VlmConfig, Weights]:
        section, card, tensors = export.in_folder(section, card, path)
        return section, Weights(dict(card), tensors)

    @classmethod
    def predictor(
        cls,
        card: VlmCard,
        weights: dict[str, Tensor] | Path,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
        device: str = "auto",
        precision: Precision | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Predictor:
        vlm_model, machine = export.reopen(card, weights, hardware.choose_device(device), precision)
        return VlmPredictor(
            vlm_model,
            machine,
            card["layout"],
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )

    @classmethod
    def export(
        cls,
        card: VlmCard,
        tensors: dict[str, Tensor],
        folder: Path,
        format: str,
        merge: bool = False,
        dtype: Precision | None = None,
    ) -> None:
        if format != "hf":
            raise InputError("a vlm can be exported as safetensors or hf")
        export.to_hf(card, tensors, folder, merge, dtype)

    @classmethod
    def _model_info(cls, card: VlmCard, name: str, folder: Path, format: str) -> ModelInfo:
        keys = ("media", "model.processor_options", "template", "max_length")
        snippet = snippets.with_modelyard(name, "records.jsonl")
        info = ModelInfo(snippet, base=card["settings"]["model"])
        info.preprocessing = [f"settings.{key}" for key in keys]
        if format == "hf" and not export.is_as_scored(card, folder):
            info.scores = {}, _NOT_AS_SCORED
        # Neither transformers nor peft would read a reward model's head.
        if format == "hf" and card["settings"]["stage"] != "rm":
            info.library, info.snippet = export.hf_snippet(card, snippets.quoted(name), folder)
        return info
