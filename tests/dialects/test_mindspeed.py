import json
from pathlib import Path

import pytest

import modelyard
from modelyard.config.dump import to_yaml
from modelyard.config.interval import Pace
from modelyard.config.patterns import select
from modelyard.config.trust import is_trusted
from modelyard.dialects.mindspeed.dialect import pattern
from modelyard.errors import InputError
from modelyard.optim.schedule import Schedule

pytestmark = pytest.mark.usefixtures("here")

SAMPLES = sorted(Path(__file__).parent.glob("samples/mindspeed/*.yaml"))
REAL = sorted(Path(__file__).parents[3].glob("shared/configs/mindspeed/*.yaml"))
BASIC = "data.dataset_param.basic_parameters"
FILE = """
data:
  dataset_param:
    dataset_type: huggingface
    attr: {messages: talk, images: pictures, role_tag: role}
    preprocess_parameters: {model_name_or_path: &MODEL org/model, video_min_pixels: 0}
    basic_parameters: {dataset: "a.json, b.jsonl", template: qwen2vl}
model: {model_name_or_path: *MODEL, trust_remote_code: true}
training: {load: *MODEL, micro_batch_size: 2, gradient_accumulation_steps: 3}
"""


def load(*overrides):
    Path("theirs.yaml").write_text(FILE)
    return modelyard.load_config("theirs.yaml", overrides)


@pytest.mark.parametrize("path", SAMPLES + REAL, ids=lambda path: path.stem)
def test_a_file_converts_and_reloads(path, monkeypatch):
    config = modelyard.load_config(path)
    Path("ours.yaml").write_text(to_yaml(config))
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert modelyard.load_config("ours.yaml") == config
    assert (config.optimizer.lr, config.schedule.warmup, config.task.lora) == (1e-5, 0.1, None)
    parallel = config.runtime.parallel
    assert (parallel.type, parallel.param_dtype, parallel.recompute) == ("fsdp", "bf16", True)
    assert (config.optimizer.clip_norm is None) == ("step3" not in path.name)


def test_their_defaults_apply_and_not_ours():
    config = load()
    task, optimizer = config.task, config.optimizer
    assert (config.seed, config.train.steps, config.schedule.type) == (42, 10000, "constant")
    assert (optimizer.lr, optimizer.weight_decay, optimizer.clip_norm) == (5e-5, 0, 1)
    assert (task.max_length, task.loss, task.template) == (1024, "per_micro_batch", "qwen2_vl")
    assert not (task.lora or task.freeze.vision or task.freeze.projector or is_trusted())
    first, second = task.data.train
    assert (Path(second.path), Path(first.media_dir)) == (
        Path.cwd() / "b.jsonl",
        Path.cwd() / "data",
    )
    assert (first.columns["images"], first.columns["system"]) == ("pictures", None)


@pytest.mark.parametrize(
    ("world", "keys", "batch", "sharding"),
    [
        (None, [], 6, "fsdp"),
        (8, [], 48, "fsdp"),
        (8, ["ulysses_parallel_size=2", "ring_attention_size=2"], 12, "fsdp"),
        (None, ["ulysses_parallel_size=2", "expert_parallel_size=8"], 24, "fsdp"),
        (2, ["expert_parallel_size=8"], 48, "fsdp"),
        (2, ["data_parallel_size=5"], 30, "fsdp"),
        (8, ["fully_shard_parallel_size=4"], 48, "hybrid"),
        (2, ["fully_shard_parallel_size=4"], 24, "fsdp"),
        (2, ["fully_shard_parallel_size=1", "fsdp_plan.param_dtype=bf16"], 12, "ddp"),
    ],
)
def test_the_global_batch_is_kept(world, keys, batch, sharding, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", str(world or ""))
    config = load(*(f"parallel.{key}" for key in keys))
    assert (config.train.batch_size, config.runtime.parallel.type) == (batch, sharding)
    assert f"the global batch is {batch}" in caplog.text


@pytest.mark.parametrize(
    ("world", "shards", "sizes"),
    [
        (8, "auto", (4, 2)),
        (2, "auto", (1, 2)),
        (None, "auto", (1, 1)),
        (8, 2, (1, 2)),
        (8, 1, (1, 2)),
    ],
)
def test_experts_and_sequences_are_divided_where_they_can_be(
    world, shards, sizes, monkeypatch, caplog
):
    monkeypatch.setenv("WORLD_SIZE", str(world or ""))
    keys = (
        "expert_parallel_size=4",
        "ulysses_parallel_size=2",
        f"fully_shard_parallel_size={shards}",
    )
    parallel = load(*(f"parallel.{key}" for key in keys)).runtime.parallel
    assert (parallel.expert_size, parallel.sequence_size) == sizes
    assert caplog.text.count("_parallel_size is not used") == sizes.count(1)


def rates(steps, **keys):
    config = load(*(f"training.{key}={value}" for key, value in keys.items()))
    schedule = Schedule(config.schedule, config.train.steps, Pace(1, 1))
    return pytest.approx([schedule(step) for step in steps])


def test_the_schedule():
    keys = {"lr": 1, "train_iters": 100, "lr_warmup_ratio": 0.1, "lr_decay_style": "cosine"}
    assert rates([0, 5, 10, 55], **keys) == [0, 0.5, 1, 0.5]
    ends = {"lr_start": 0.2, "lr_min": 0.1}
    assert rates([0, 30, 50, 99], **keys, **ends, lr_decay_ratio=0.5) == [0.2, 0.55, 0.1, 0.1]
    assert rates([100], **keys | {"lr_decay_style": "linear"}, **ends) == [0.1]
    assert rates([1], **keys | {"train_iters": 19}) == [1]  # 1.9 steps of warm-up are 1


@pytest.mark.parametrize(
    ("theirs", "chosen"),
    [
        ("m.{*}", ["m.1", "m.2", "m.12"]),
        ("m.{2-12}", ["m.2", "m.12"]),
        ("m.?", ["m.1", "m.2"]),
        ("*.q", ["m.1.q"]),
        ("m.{0-1}*", ["m.1", "m.12", "m.1.q"]),
    ],
)
def test_patterns(theirs, chosen):
    assert select(["m", "m.1", "m.2", "m.12", "m.1.q", "mx2"], pattern(theirs), "key") == chosen


@pytest.mark.parametrize("place", ["features", "parallel", "model"])
def test_features_count_wherever_they_are(place):
    keys = "recompute=true", "loss_cfg.loss_type=per_sample_loss", "enable_dynamic_chunk_loss=true"
    config = load("training.micro_batch_size=3", *(f"{place}.{key}" for key in keys))
    assert config.runtime.parallel.recompute
    assert (config.task.loss, config.task.loss_chunk_size) == ("per_sample", 1024)


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ([f"{BASIC}.packing=true"], "task.packing", "isolated"),
        ([f"{BASIC}.neat_packing=true"], "task.max_length", 1023),
        ([f"{BASIC}.stage=pretrain"], "task.packing", "joined"),
        ([f"{BASIC}.enable_thinking=false"], "task.enable_thinking", False),
        ([f"{BASIC}.chat_template=t.jinja"], "task.template", None),
        ([f"{BASIC}.val_dataset=v.json"], "task.data.val", None),
        ([f"{BASIC}.val_dataset=v.json", "training.val_interval=5"], "evaluation.every", 5),
        (["training.train_epochs=2"], "train.steps", None),
        (["train.epochs=2"], "train.epochs", 2),
        (["training.lora.enable=true"], "task.lora.targets", ["q_proj", "k_proj", "v_proj"]),
        (["training.optimizer=muon", "training.muon_momentum=0.9"], "optimizer.momentum", 0.9),
        (["training.no_decay_modules=[RMSNorm]"], "optimizer.no_decay", ["norms"]),
        (["training.no_decay_params=[bias, emb]"], "optimizer.no_decay", ["biases", "**emb**"]),
        (["model.freeze=[model.visual]"], "task.freeze.projector", True),
        (["model.freeze=['a.{*}']"], "task.freeze.modules", ["a.*"]),
        (["features.enable_activation_offload=true"], "runtime.parallel.offload_activations", True),
        ([f"{BASIC}.streaming=true", f"{BASIC}.packing=true"], "task.packing", "isolated"),
        (["tools.profile.enable=true"], "runtime.profile.start", 10),
        (["tools.memory_profile.enable=true"], "runtime.profile.memory", True),
        (["model.model_name_or_path=org/other"], "task.model.processor", None),
        (["training.load=org/tuned", "training.load_format=hf"], "task.model.name", "org/tuned"),
    ],
)
def test_a_key_is_honoured(overrides, key, value):
    found = load(*overrides).model_dump(mode="json")
    for name in key.split("."):
        found = found[name]
    assert found == value


def test_the_first_rule_that_matches_scales_the_rate():
    rules = [{"match": r"vis\w+", "scale": 0.1}, {"match": "head|vis"}]
    scales = load(f"training.lr_scaling_plan={json.dumps(rules)}").optimizer.lr_scale
    names = ["visual.w", "head.w", "m.visual.w"]
    assert [(select(names, text, "key"), scale) for text, scale in scales.items()] == [
        (["visual.w"], 0.1),
        (["visual.w", "head.w"], 1),
    ]


@pytest.mark.parametrize(
    "override",
    [
        "parallel.tensor_parallel_size=2",
        "model.mtp_num_layers=1",
        "model.model_id=qwen3_tts",
        "model.model_id=ltx2",
        "training.quantization_plan={recipe_name: mxfp8}",
        "gpt_args={lr: 1}",
        "training.plugin=[my/code]",
        "training.load=out/iter_0000100",
        f"{BASIC}.stage=dpo",
        "data.dataset_param.dataset_type=mine",
        "data.dataset_param.preprocess_parameters.use_audio_in_video=true",
    ],
)
def test_a_key_is_refused_by_name(override):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]}: refused"):
        load(override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{BASIC}.template=qwen3vl", "Did you mean qwen3_vl"),
        ("model.model_id=qwen35", "Did you mean qwen3_5"),
        ("model.gdn_implementation=tritn", "expected 'eager'"),
        ("parallel.ep_plan.dispatcher=all2all", "expected 'alltoall'"),
        ("parallel.ep_plan.dispacher=alltoall", "Did you mean dispatcher"),
        ("training.lora.rank=0", "expected greater than 0"),
        ("data.dataloader_param.collate_param.model_name=qwen", "expected 'qwen3vl'"),
    ],
)
def test_a_value_that_means_nothing_is_an_error_even_without_effect(override, message):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]}: .*{message}"):
        load(override)


def test_a_misspelt_key_is_an_error():
    Path("typo.yaml").write_text(FILE.replace("micro_batch_size", "micro_batchsize"))
    with pytest.raises(InputError, match=r"typo.yaml:9.*Did you mean training.micro_batch_size"):
        modelyard.load_config("typo.yaml")
