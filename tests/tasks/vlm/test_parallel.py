"""Ranks that divide experts or tokens train, score and answer as one process does."""

import json
import signal
from pathlib import Path

import children
import pytest
import qwen3_5_helpers as qwen
import torch
import vlm_helpers
from runs_helpers import assert_close, toy, weights
from safetensors.torch import load_file

import modelyard
from modelyard import api
from modelyard.engine.distributed import layers
from modelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
slow = pytest.mark.slow

LORA = {"lora": {"rank": 2, "init": False}}
FULL = {"lora": None, "freeze": {"vision": False, "projector": False}}
PACKED = {"packing": "isolated", "max_length": 400, "pack_window": 2}
# Every step is clipped, so the weights are right only if the gradients and their norm are.
SGD = {"type": "sgd", "lr": 0.5, "clip_norm": 0.2}
EXPERTS, TOKENS = {"type": "fsdp", "expert_size": 2}, {"sequence_size": 2}


def settings(kind, task, optimizer=SGD, steps=2, **model):
    """Each step has text, images and video, and the ranks get different ones."""
    records = qwen.mixed("qwen3_5" if "_vl" in kind or kind in qwen.KINDS[:2] else "qwen3_5_text")
    if (stage := task.get("stage")) in ("dpo", "rm"):
        worse = {"role": "assistant", "content": "No idea"}
        records = [
            each | {"messages": each["messages"][:-1], "chosen": each["messages"][-1]}
            for each in records
        ]
        records = [each | {"rejected": worse} for each in records]
    elif stage == "kto":
        records = [each | {"label": number % 3 > 0} for number, each in enumerate(records)]
    folder = qwen.tiny(kind, **model) if kind in qwen.KINDS else vlm_helpers.tiny(kind)
    task = {"model": folder, "answers": {"max_new_tokens": 3, "before": False}, **task}
    train = {"steps": steps, "batch_size": 3, "log_every": 1, "ema": 0.5}
    sections = {"train": train, "optimizer": optimizer, "evaluation": {"every": steps}}
    sections["schedule"] = {"type": "constant", "warmup": 0}
    return vlm_helpers.config("llama", records, records[-3:], task, **sections)


def train(config, parallel, ranks, *overrides, out="run", **options):
    Path("ranks.json").write_text(json.dumps(config))
    overrides = (f"runtime.parallel={json.dumps(parallel)}", *overrides)
    return children.run("train", "ranks.json", *overrides, "--out", out, ranks=ranks, **options)


def answers(run):
    """With the records' images and truths, as the report shows them."""
    return json.loads(Path(run, "panels.json").read_text())


@pytest.mark.parametrize(
    ("ranks", "kind", "task", "parallel"),
    [
        (
            2,
            "qwen3_5_moe",
            FULL | PACKED | {"router_loss": 0.5},
            EXPERTS | TOKENS | {"offload_activations": True},
        ),
        (2, "qwen3_vl", LORA | {"stage": "dpo"}, TOKENS),
        *[
            pytest.param(*case, marks=slow)
            for case in [
                (2, "qwen3_vl_moe", LORA, EXPERTS | {"meta_init": True}),
                (2, "qwen3_5", FULL | {"stage": "rm"}, TOKENS | {"type": "fsdp"}),
                (2, "qwen3_moe", {"lora": None, "fast_path": False}, EXPERTS),
                (4, "qwen3_5_moe", FULL | PACKED, EXPERTS | TOKENS | {"recompute": True}),
                (4, "qwen3_5_moe", LORA | {"stage": "kto"}, EXPERTS | TOKENS | {"expert_size": 4}),
                (4, "qwen3_vl_moe", FULL, EXPERTS | {"meta_init": True, "cpu_offload": True}),
                (4, "qwen3_moe", {"lora": None}, EXPERTS | {"type": "hybrid", "shard_size": 2}),
            ]
        ],
    ],
)
def test_weights_scores_and_answers_equal_one_process(ranks, kind, task, parallel):
    config = settings(kind, task)
    modelyard.train(config, "one")
    train(config, parallel, ranks).ok()
    assert_close("run", "one", 1e-4)
    if "stage" not in task:
        assert answers("run") == answers("one")


@slow
def test_four_ranks_share_fewer_key_heads_and_accumulate():
    config = settings("qwen3_5", FULL | PACKED, num_attention_heads=4, num_key_value_heads=2)
    modelyard.train(config, "one")
    train(config, {"type": "fsdp", "sequence_size": 4}, 4, "train.micro_batch_size=1").ok()
    assert_close("run", "one", 1e-4)


@pytest.mark.parametrize(
    ("rule", "launches"),
    [
        ("adamw", [(2, EXPERTS)]),
        pytest.param(
            "keras_lamb",
            [(4, EXPERTS | TOKENS), (2, {"type": "fsdp"}), (4, EXPERTS | {"expert_size": 4})],
            marks=slow,
        ),
    ],
)
def test_a_checkpoint_resumes_at_other_sizes_and_exports_whole(rule, launches):
    optimizer = {"type": rule, "eps": 1e-3, "lr": 0.01, "clip_norm": 0.2}
    config = settings("qwen3_5_moe_text", {"lora": None}, optimizer, steps=len(launches) + 2)
    modelyard.train(config, "one")
    stop = [children.before(children.STEP, 1, children.send(signal.SIGTERM), rank=0)]
    for ranks, parallel in [(1, {}), *launches]:
        ended = train(config, parallel, ranks, "train.micro_batch_size=1", hooks=stop)
        assert ended.status == 128 + signal.SIGTERM, ended.err
    for file in Path(f"run/checkpoints/step-{len(launches) + 1}").glob("rank-*"):
        own = load_file(file)["model.model.layers.0.mlp.experts.down_proj"]
        assert own.shape == (4 // ranks, 24, 8)
    modelyard.train(config, "run")
    assert_close("run", "one", 1e-4)
    modelyard.export("run", "whole", format="hf")
    torch.testing.assert_close(vlm_helpers.stock("whole")[0].state_dict(), weights("run"))


@slow
def test_a_quantised_base():
    config = settings("qwen3_5_moe_text", LORA)
    config["task"]["model"] = {"name": config["task"]["model"], "quantize": 4}
    modelyard.train(config, "one")
    train(config, EXPERTS | TOKENS, 2).ok()
    assert_close("run", "one", 1e-4)


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(precision):
    config = settings("qwen3_5_moe_text", {"lora": None})
    config["runtime"]["precision"] = precision
    modelyard.train(config, "one")
    train(config, EXPERTS | TOKENS | {"param_dtype": precision}, 2).ok()
    torch.testing.assert_close(weights("run"), weights("one"), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("kind", "task", "parallel", "message"),
    [
        ("llama", {}, EXPERTS, "expert_size: this llama model has no experts"),
        ("qwen3_moe", {}, EXPERTS | {"expert_size": 3}, "3 must divide the model's 4 experts"),
        ("qwen3_moe", {"lora": {"train_modules": ["experts"]}}, EXPERTS, "lora.train_modules"),
        ("qwen3_moe", {}, {"expert_size": 2}, "expert_size needs the type fsdp"),
        ("llama", {}, {"sequence_size": 4}, "4 must divide the model's num_attention_heads"),
        ("llama", {"fast_path": False}, TOKENS, "sequence_size needs the fast path"),
        (None, {}, TOKENS, "sequence_size is for the task vlm"),
    ],
)
def test_check_refuses_by_name(kind, task, parallel, message):
    runtime = {"parallel": parallel}
    if kind:
        config = vlm_helpers.config(kind, vlm_helpers.mixed(kind), task=task, runtime=runtime)
    with pytest.raises(InputError, match=message):
        api.check(modelyard.load_config(config if kind else toy(runtime=runtime)))


def test_the_size_must_divide_the_ranks():
    ended = children.run("check", toy(), "runtime.parallel.sequence_size=3", ranks=2)
    assert ended.status == 2 and "sequence_size: 3 must divide the 2 ranks" in ended.err


def test_an_offloaded_module_keeps_only_a_copy_of_its_input():
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    x = torch.randn(2, 3, requires_grad=True)
    expected = torch.autograd.grad(block(x * 2).sum(), [x, *block.parameters()])
    layers.recompute(block)
    layers.offload(block, torch.device("cuda"))  # which copies, also where there is none
    total = block(given := x * 2).sum()
    given.data.zero_()
    torch.testing.assert_close(torch.autograd.grad(total, [x, *block.parameters()]), expected)
