import dataclasses
import json
import math
from pathlib import Path

import pytest

import modelyard
from modelyard.config.dump import to_yaml
from modelyard.config.interval import Pace
from modelyard.config.patterns import select
from modelyard.config.tree import Origin, Problems, from_python
from modelyard.dialects.llamafactory import dialect
from modelyard.dialects.llamafactory.usage import read_usage
from modelyard.dialects.source_config import SourceConfig
from modelyard.errors import InputError
from modelyard.optim.schedule import Schedule

pytestmark = pytest.mark.usefixtures("here")

SAMPLES = sorted(Path(__file__).parent.glob("samples/llamafactory/*.yaml"))
REAL = sorted(Path(__file__).parents[3].glob("shared/configs/llamafactory/*.yaml"))


def load(*overrides, **keys):
    keys = {"model_name_or_path": "org/model", "dataset": "one, two"} | keys
    Path("configs").mkdir(exist_ok=True)
    Path("configs/theirs.yaml").write_text(json.dumps(keys, indent=0))
    return modelyard.load_config("configs/theirs.yaml", overrides)


@pytest.mark.parametrize("path", SAMPLES + REAL, ids=lambda path: path.stem)
def test_a_file_converts_and_reloads(path, monkeypatch):
    config = modelyard.load_config(path)
    Path("ours.yaml").write_text(to_yaml(config))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert modelyard.load_config("ours.yaml") == config
    assert modelyard.load_config(path).train.batch_size == 4 * config.train.batch_size
    assert (config.train.epochs, config.schedule.warmup) == (3, 0.1)
    assert bool(config.task.lora) == ("lora" in path.name)
    assert (config.runtime.parallel.type == "fsdp") == ("full" in path.name)
    assert (config.task.loss == "per_micro_batch") == ("vl" in path.name)


def test_their_defaults_apply_and_not_ours():
    config = load(finetuning_type="full", max_samples=5)
    task = config.task
    assert (config.seed, config.train.batch_size, config.schedule.type) == (42, 8, "linear")
    assert (config.optimizer.lr, config.optimizer.weight_decay) == (5e-5, 0)
    assert task.freeze.vision and task.freeze.projector and task.lora is None
    sets = [(Path(one.path).name, one.name, one.max_samples) for one in task.data.train]
    assert sets == [("data", "one", 5), ("data", "two", 5)]


def test_every_training_argument_is_known_at_its_default():
    from transformers import TrainingArguments

    defaults = {
        field.name: getattr(field.default, "value", field.default)
        for field in dataclasses.fields(TrainingArguments)
        if field.init and field.default is not dataclasses.MISSING
    }
    assert len(defaults) > 90
    assert load(**defaults | {"do_train": True}) == load(
        project=defaults["project"], dataloader_num_workers=0, torch_compile=False
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("linear", "cosine", "constant", "constant_with_warmup")),
        ("cosine_with_restarts", {}),
        ("polynomial", {"power": 2.0, "lr_end": 0.1}),
        ("cosine_with_min_lr", {"min_lr": 0.1}),
    ],
)
def test_the_schedule_is_that_of_transformers(name, options):
    import torch
    from transformers import get_scheduler

    keys = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "learning_rate": 0.5}
    ours = Schedule(load(**keys, max_steps=22, warmup_ratio=0.1).schedule, 22, Pace(1, 1))
    rule = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    (theirs,) = get_scheduler(name, rule, math.ceil(2.2), 22, options).lr_lambdas
    assert list(map(ours, range(22))) == pytest.approx(list(map(theirs, range(22))))


@pytest.mark.parametrize(
    ("keys", "key", "value"),
    [
        ({"packing": True}, "task.packing", "joined"),
        ({"neat_packing": True}, "task.packing", "isolated"),
        ({"packing": True, "cutoff_len": 10}, "task.max_length", 9),
        ({"stage": "pt"}, "task.stage", "pretrain"),
        ({"lora_target": "q_proj, v_proj"}, "task.lora.targets", ["q_proj", "v_proj"]),
        ({"loraplus_lr_ratio": 16}, "optimizer.lr_scale", {"**.lora_B.**": 16}),
        ({"finetuning_type": "freeze"}, "task.freeze.train_layers", 2),
        ({"template": "gemma3"}, "task.template", None),
        ({"flash_attn": "disabled"}, "task.model.attention", "eager"),
        ({"video_maxlen": 8}, "task.media.video_max_frames", 8),
        ({"val_size": 0.1}, "task.data.val_fraction", 0.1),
        ({"dataset": "my.jsonl"}, "task.data.train.0.name", None),
        (
            {"mix_strategy": "interleave_over", "interleave_probs": "0.7,0.3"},
            "task.data.train.1.probability",
            0.3,
        ),
        ({"eval_strategy": "steps", "logging_steps": 7}, "evaluation.every", 7),
        ({"evaluation_strategy": "epoch"}, "evaluation.every", "1 epoch"),
        ({"eval_strategy": "no", "eval_steps": 5}, "evaluation.every", "3 epochs"),
        ({"save_steps": 0.25, "max_steps": 10}, "checkpoint.every", 3),
        ({"save_steps": 0.5}, "checkpoint.every", "1.5 epochs"),
        ({"load_best_model_at_end": True}, "evaluation.final", "best"),
        ({"report_to": ["swanlab", "tensorboard"]}, "tracking.to", ["tensorboard"]),
        ({"fp16": True}, "runtime.precision", "fp16"),
        ({"fsdp": "full_shard offload"}, "runtime.parallel.cpu_offload", True),
        ({"disable_gradient_checkpointing": True}, "runtime.parallel.recompute", False),
        ({"optim": "sgd"}, "optimizer.momentum", 0),
        ({"max_grad_norm": 0}, "optimizer.clip_norm", None),
        (
            {"quantization_bit": 4, "double_quantization": False},
            "task.model.quantize.double",
            False,
        ),
        ({"quantization_bit": 8, "quantization_type": "fp4"}, "task.model.quantize.bits", 8),
        ({"use_galore": True, "galore_layerwise": True}, "optimizer.clip_norm", None),
        ({"use_apollo": True}, "optimizer.options.svd", False),
        ({"pissa_init": True}, "task.lora.init", "pissa_niter_16"),
        ({"use_llama_pro": True}, "task.freeze.spread_layers", True),
        ({"add_tokens": "<a>, <b>"}, "task.model.new_tokens", ["<a>", "<b>"]),
        (
            {"add_special_tokens": "<a>", "resize_vocab": True},
            "task.model.new_special_tokens.0",
            "<a>",
        ),
        ({"audio_sampling_rate": 8000}, "task.media.audio_sampling_rate", 8000),
        ({"template": "qwen2_audio"}, "task.loss", "per_micro_batch"),
        ({"template": "qwen2_vl", "use_dft_loss": True}, "task.loss", "per_token"),
        ({"stage": "pt", "use_dft_loss": True}, "task.token_loss", "cross_entropy"),
        ({"stage": "dpo", "lora_dropout": 0.1, "packing": True}, "task.lora.dropout", 0),
        ({"stage": "dpo", "simpo_gamma": 2, "streaming": True}, "task.data.streaming", False),
        ({"stage": "dpo", "ref_model": "org/model"}, "task.preference.loss", "sigmoid"),
        ({"stage": "kto", "pref_loss": "orpo", "pref_beta": 2}, "task.preference.beta", 2),
        ({"dataset_dir": "REMOTE:a/b"}, "task.data.train.0.path", "hf://datasets/a/b"),
    ],
)
def test_a_key_is_honoured(keys, key, value):
    found = load(**keys).model_dump(mode="json")
    for name in key.split("."):
        found = found[int(name) if name.isdigit() else name]
    assert found == value


def test_only_the_named_parts_of_the_last_layers_train():
    (frozen,) = load(finetuning_type="freeze", freeze_trainable_modules="mlp").task.freeze.modules
    names = ["m.layers.1", "m.layers.1.mlp", "m.layers.1.mlp.up", "m.layers.1.self_attn"]
    assert select(names, frozen, "key") == ["m.layers.1.self_attn"]


def test_overrides_take_their_keys_and_ours():
    config = load("learning_rate=1e-3", "train.steps=2", "task.model=org/other", num_train_epochs=3)
    assert (config.optimizer.lr, config.train.steps) == (1e-3, 2)
    assert config.task.model.name == "org/other"
    with pytest.raises(InputError, match="learning_rat"):
        load("learning_rat=1e-3")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stage", "ppo"),
        ("use_kt", True),
        ("fp8", True),
        ("tensor_model_parallel_size", 1),
        ("resize_vocab", True),
        ("init_special_tokens", "desc_init"),
        ("use_badam", True),
        ("template", "vicuna"),
        ("do_train", False),
        ("label_smoothing_factor", 0.1),
        ("resume_from_checkpoint", "out/checkpoint-500"),
        ("lr_scheduler_type", "reduce_lr_on_plateau"),
        ("lr_scheduler_kwargs", {"num_cycles": 3}),
    ],
)
def test_a_key_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=rf"theirs.yaml:\d+: {key}: refused"):
        load(**{key: value})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "qwen3_nothnk"}, "no template qwen3_nothnk. Did you mean qwen3_nothink"),
        ({"template": "gemma33", "stage": "pt"}, "no template gemma33"),
        ({"pref_loss": "sigmiod"}, "pref_loss: expected 'sigmoid'"),
        ({"pref_bta": 0.1}, "unknown key. Did you mean pref_beta"),
        ({"galore_rnk": 4}, "unknown key. Did you mean galore_rank"),
        ({"quantization_type": "nf5"}, "quantization_type: expected"),
        ({"finetuning_type": "full", "lora_rank": -1}, "lora_rank: expected greater than 0"),
        ({"plot_loss": "maybe"}, "plot_loss: expected a valid boolean"),
        ({"report_to": "tensorbord"}, "no tracker tensorbord"),
        ({"fsdp": "ful_shard"}, "fsdp: expected"),
        ({"finetuning_type": "full", "use_dora": True}, "needs finetuning_type: lora"),
        ({"quantization_bit": 4, "quantization_method": "hqq"}, "only bnb"),
        ({"stage": "dpo", "ref_model": "org/other"}, "ref_model: refused: it differs"),
        ({"stage": "dpo", "pref_loss": "kto_pair"}, "Use the stage kto"),
        ({"stage": "dpo", "pref_loss": "ipo", "dpo_label_smoothing": 0.1}, "needs pref_loss"),
        ({"stage": "kto", "pref_ftx": 1}, "pref_ftx: refused"),
        ({"model": "org/model", "train_dataset": "a.yaml"}, "LLaMA-Factory's v1 trainer"),
    ],
)
def test_a_value_that_cannot_be_meant_is_named_once(keys, message):
    with pytest.raises(InputError, match=message) as caught:
        load(**keys)
    assert str(caught.value).count("theirs.yaml") == 1


def test_every_key_without_effect_has_its_value_checked():
    for keys in ({}, {"finetuning_type": "full", "stage": "pt"}, {"stage": "dpo"}):
        tree = from_python(
            {"model_name_or_path": "a/b", "dataset": "c", **keys}, Origin("", Path())
        )
        file, checked = SourceConfig([tree], (), {}, Problems()), set()
        file.validated = lambda key, kind, default=None, file=file, checked=checked: (
            checked.add(key) or SourceConfig.validated(file, key, kind, default)
        )
        dialect.translate(file)
        assert len(checked) > 300 and file._asked <= checked


def test_special_tokens_may_be_listed_in_a_file():
    Path("tokens.yaml").write_text('"<|a.b|>": The first\n"<|c|>": The second')
    model = load(new_special_tokens_config="tokens.yaml", add_special_tokens="<d>").task.model
    assert model.new_special_tokens == ("<|a.b|>", "<|c|>")


def usage(*overrides, **keys):
    Path("use.yaml").write_text(json.dumps({"model_name_or_path": "org/model"} | keys))
    return read_usage(Path("use.yaml"), overrides)


def test_a_file_for_inference_gives_a_model_and_their_sampling():
    found = usage(
        "top_k=5", template="qwen", adapter_name_or_path="org/adapter", quantization_bit=4
    )
    task = found.task
    assert (task.template, task.lora.adapter, task.model.quantize.bits) == (
        "chatml",
        "org/adapter",
        4,
    )
    assert task.system.startswith("You are Qwen")
    theirs = {"max_new_tokens": 1024, "temperature": 0.95, "top_p": 0.7, "repetition_penalty": 1}
    assert found.sampling == theirs | {"top_k": 5}
    assert (found.export_dir, found.dtype, found.run) == (None, None, None)
    assert usage(do_sample=False).sampling["temperature"] == 0
    with pytest.raises(InputError, match=r"trains nothing. Run it with: modelyard chat use\.yaml"):
        modelyard.load_config("use.yaml")


def test_a_file_for_merging_gives_a_folder_and_a_type():
    found = usage("task.system=Hi", export_dir="merged", export_size=5, infer_dtype="bfloat16")
    assert (found.export_dir, found.dtype) == ("merged", "bf16")
    assert (found.task.lora, found.task.system) == (None, "Hi")
    with pytest.raises(InputError, match=r"modelyard export use\.yaml"):
        modelyard.load_config("use.yaml")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"export_quantization_bit": 4}, "refused: GPTQ"),
        ({"num_beams": 4}, "no beam search"),
        ({"infer_backend": "vlm"}, "infer_backend: expected"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"dataset": "one"}, "not one of LLaMA-Factory's files for inference"),
    ],
)
def test_a_file_for_inference_is_checked(keys, message):
    with pytest.raises(InputError, match=message):
        usage(**keys)


def test_deepspeed_is_read_beside_the_file_or_by_its_name(caplog):
    named = "examples/ds_z2_offload_config.json"
    parallel = load(deepspeed=named).runtime.parallel
    assert (parallel.type, parallel.cpu_offload) == ("fsdp", True)
    assert "By its name it is ZeRO-2 with offload" in caplog.text
    with pytest.raises(InputError, match="tells no ZeRO stage"):
        load(deepspeed="settings.json")

    beside = Path("configs/ds_z2_offload_config.json")
    settings = {
        "train_batch_size": 32,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 0},
    }
    beside.write_text(json.dumps(settings))
    for config in (load(deepspeed=named), load(f"deepspeed={beside}"), load(deepspeed=settings)):
        assert (config.runtime.parallel.type, config.runtime.precision) == ("ddp", "bf16")
        assert config.train.batch_size == 32
    with pytest.raises(InputError, match="Give the YAML file"):
        modelyard.load_config(beside)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_clipping": 0.5}, "max_grad_norm is 1"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler: refused"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "params.lr: refused"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "quantised"),
        ({"zero_optimisation": {"stage": 3}}, "unknown key"),
    ],
)
def test_deepspeed_settings_that_would_change_results_are_refused(settings, message):
    Path("ds.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=rf"ds.json:1: .*{message}"):
        load(deepspeed="ds.json")


def test_what_cannot_go_with_a_stream_is_settled_in_the_files_own_terms(tmp_path):
    path = tmp_path / "pt.yaml"
    path.write_text(
        "{model_name_or_path: a/b, stage: pt, finetuning_type: lora, dataset: a.jsonl, "
        "streaming: true, max_steps: 5, group_by_length: true, torch_compile: true}"
    )
    config = modelyard.load_config(path)
    assert (config.task.packing, config.task.group_by_length) == ("joined", False)
    assert config.task.data.streaming and config.runtime.compile == "auto"


def test_finding_a_batch_size_keeps_the_global_batch():
    train = load(auto_find_batch_size=True, gradient_accumulation_steps=2).train
    assert (train.micro_batch_size, train.batch_size) == ("auto", 16)
