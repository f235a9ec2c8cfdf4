"""The files of MindSpeed-MM and LLaMA-Factory train, given a model and data."""

import json
import math
from pathlib import Path

import pytest
import torch
from conversation_helpers import write
from safetensors import safe_open
from safetensors.torch import load_file
from vlm_helpers import chat, clip, mixed, stock, tiny

import modelyard
from modelyard.dialects.llamafactory.usage import read_usage

pytestmark = pytest.mark.usefixtures("here")

SAMPLES = Path(__file__).with_name("samples")


def trained(path, *overrides):
    """The names of the weights that two steps with finite losses have saved."""
    modelyard.train(path, "run", [*overrides, "runtime.threads=1", "runtime.workers=0"])
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    assert rows[-1]["step"] == 2 and losses and all(0 < loss < math.inf for loss in losses)
    with safe_open("run/model.safetensors", "pt") as weights:
        return list(weights.keys())


def catalogue(kind):
    write("data/talk.json", mixed(kind))
    write("data/tasks.json", [{"instruction": "Add", "input": "1 2", "output": "3"}])
    tags = {"role": "role", "content": "content", "user": "user", "assistant": "assistant"}
    talk = {
        "file_name": "talk.json",
        "formatting": "sharegpt",
        "columns": {name: name for name in ("messages", "images", "videos")},
        "tags": {f"{tag}_tag": name for tag, name in tags.items()},
    }
    entries = {"talk": talk, "tasks": {"file_name": "tasks.json"}}
    Path("data/dataset_info.json").write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("name", "kind", "overrides"),
    [
        ("pictures_vl_full", "qwen3_vl", ["neat_packing=true", "cutoff_len=200"]),
        ("text_lora", "qwen3", ["loraplus_lr_ratio=4", "val_size=1"]),
        (
            "text_freeze",
            "llama",
            ["freeze_trainable_layers=1", "freeze_trainable_modules=mlp"],
        ),
    ],
)
def test_llamafactory(name, kind, overrides):
    catalogue(kind)
    path, model = SAMPLES / f"llamafactory/{name}.yaml", f"model_name_or_path={tiny(kind)}"
    names = trained(path, model, "max_steps=2", "gradient_accumulation_steps=2", *overrides)
    assert any(".lora_" in each for each in names) == ("lora" in name)


def test_a_later_file_continues_the_run_that_it_names():
    catalogue("qwen3")
    path = SAMPLES / "llamafactory/text_lora.yaml"
    keys = [f"model_name_or_path={tiny('qwen3')}", "max_steps=2", "gradient_accumulation_steps=1"]
    trained(path, *keys, "lora_rank=2", "lora_alpha=7")
    Path("run").rename("first")
    config = modelyard.load_config(path, [*keys, "adapter_name_or_path=first", "stage=dpo"])
    assert (Path(config.init_from).name, config.task.lora.alpha) == ("first", 7)
    trained(path, *keys, "adapter_name_or_path=first", "learning_rate=1e-12")
    before, after = (load_file(f"{run}/model.safetensors") for run in ("first", "run"))
    torch.testing.assert_close(after, before, atol=1e-9, rtol=0)
    with pytest.raises(modelyard.InputError, match="a run of another finetuning_type"):
        modelyard.load_config(path, ["model_name_or_path=first", "finetuning_type=full"])
    Path("use.yaml").write_text("{model_name_or_path: a/b, adapter_name_or_path: first}")
    assert read_usage(Path("use.yaml")).run.name == "first"


def test_mindspeed():
    write("talk.json", mixed("qwen3_vl_moe"))
    names = trained(
        SAMPLES / "mindspeed/experts.yaml",
        f"model.model_name_or_path={tiny('qwen3_vl_moe')}",
        "data.dataset_param.basic_parameters.dataset=talk.json",
        "data.dataset_param.attr.videos=videos",
        "training.train_iters=2",
    )
    assert any("language_model" in each for each in names)


@pytest.mark.parametrize(
    ("kind", "frozen"),
    [
        ("qwen3_omni_moe", "[visual.blocks, audio_tower, 'model.layers.{0-0}']"),
        pytest.param(
            "qwen3_asr", "[thinker.audio_tower, thinker.model.layers.0]", marks=pytest.mark.slow
        ),
    ],
)
def test_mindspeed_names_the_parts_of_a_thinker(kind, frozen):
    write("talk.json", [chat("<audio>", "Hello", audios=[clip("one.wav")])])
    data, form = "data.dataset_param", "qwen3_asr" if kind == "qwen3_asr" else "huggingface"
    trained(
        SAMPLES / "mindspeed/experts.yaml",
        *(
            f"model.model_name_or_path={tiny(kind)}",
            f"model.model_id={kind}",
            f"model.freeze={frozen}",
        ),
        *(f"{data}.basic_parameters.dataset=talk.json", f"{data}.dataset_type={form}"),
        *(f"{data}.attr.audios=audios", "training.train_iters=2", "train.batch_size=1"),
    )
    after = load_file("run/model.safetensors")
    before = stock(tiny(kind))[0].state_dict()
    changed = " ".join(name for name in after if not torch.equal(after[name], before[name]))
    assert "model.layers.1." in changed
    assert not any(part in changed for part in ("model.layers.0.", "audio_tower", "visual.blocks"))
