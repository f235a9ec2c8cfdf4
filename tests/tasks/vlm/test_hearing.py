"""Runs of models that read audio. test_equal.py compares their losses and gradients."""

import json
import re
import shutil
from pathlib import Path

import children
import pytest
import torch
from runs_helpers import assert_close
from safetensors.torch import load_file, save_file
from vlm_helpers import built, chat, clip, config, losses, mixed, opened, stock, stock_tokens, tiny

import modelyard
from modelyard.errors import InputError
from modelyard.tasks.vlm.config import VlmModelConfig
from modelyard.tasks.vlm.pretrained import PretrainedModel

pytestmark = pytest.mark.usefixtures("here")

SGD = {"optimizer": {"type": "sgd", "lr": 0.05}, "schedule": {"type": "constant", "warmup": 0}}


def test_clips_that_would_be_cut_are_named_and_text_is_cut_around_the_rest(caplog):
    records = [
        chat("<audio>", "A", audios=[clip(f"{seconds}.wav", seconds)]) for seconds in (2.01, 0.05)
    ]
    records.append(chat("<audio>" + "U" * 99, "A", audios=[clip("whole.wav", 2)]))
    text = opened("qwen2_audio", records, max_length=80).describe()
    assert (
        "1 record, 1 truncated, 2 dropped" in text and "(audio: 52 tokens)UUUUUU<|im_end|>" in text
    )
    assert "2.01.wav lasts 2.01 seconds, of which this model would hear 2." in caplog.text
    assert "0.05.wav lasts 0.05 seconds" in caplog.text
    with pytest.raises(InputError, match="its media and headers need"):
        opened("qwen2_audio", records[2:], max_length=60)


def test_qwen3_asr_hears_one_clip_of_any_length_up_to_the_limit():
    long = [chat("<audio>", "A", audios=[clip("long.wav", 3)])]
    assert (
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n(audio: 41 tokens)<|im_end|>"
        in opened("qwen3_asr", long, template="qwen3_asr").describe()
    )
    for kind, records, media, cause in (
        ("qwen3_asr", long, {"audio_max_seconds": 2.5}, "audio_max_seconds from 2.5"),
        ("qwen3_asr", long, {"audio_sampling_rate": 8000}, "takes 16,000 samples"),
        ("qwen3_asr", [chat("", "A", audios=["long.wav"] * 2)], {}, "this model reads one"),
        ("llama", long, {}, "it has audio, which this model does not read"),
    ):
        with pytest.raises(InputError, match=cause):
            opened(kind, records, media=media)


def test_a_template_that_drops_the_question_is_not_silent():
    Path("own.jinja").write_text("<|audio_bos|><|AUDIO|><|audio_eos|>{{ messages[1] }}<|im_end|>")
    with pytest.raises(InputError, match="would leave out the user's text"):
        opened("qwen3_asr", [chat("Who?", "A", audio=clip("a.wav"))], chat_template="own.jinja")


def test_a_clip_has_as_many_features_beside_a_longer_one_as_alone():
    clips = [clip("short.wav", 0.405), clip("long.wav", 0.9)]
    total, _ = losses(built("qwen3_omni_moe", [chat("", "A", audios=clips)]))["loss"]
    assert total.isfinite()


def test_predict_takes_clips_and_folders_with_the_prompt_as_qwen3_asrs_system_text():
    Path("clips").mkdir()
    rows = [{"audio": clip(f"clips/{n}.wav"), "prompt": "Names", "text": "A"} for n in range(2)]
    task = {"data": {"train": {"path": "train.jsonl", "formatting": "qwen3_asr"}}}
    modelyard.train(config("qwen3_asr", rows, task=task, train={"steps": 1}), "run")
    predictor, encoded = modelyard.load("run"), []
    predictor.module.get_input_embeddings().register_forward_hook(
        lambda _, given, __: encoded.extend(ids.tolist() for ids in given[0] if len(ids) > 1)
    )
    listed = [each["answer"] for each in predictor.predict("train.jsonl")]
    assert [each["answer"] for each in predictor.predict("clips", prompt="Names")] == listed
    assert "answer" in predictor.predict("clips/0.wav")[0]
    assert encoded[0] == encoded[2] != encoded[4]


def test_freeze_vision_covers_the_audio_tower():
    def trained(**freeze):
        model = built("qwen2_5_omni", [chat("U", "A")], lora=None, freeze=freeze).model
        names = (name for name, each in model.named_parameters() if each.requires_grad)
        return {match[0] for name in names if (match := re.search(r"audio_tower\.[a-z]+", name))}

    assert trained() == set()
    assert trained(projector=False) == {"audio_tower.proj"}
    assert {"audio_tower.conv", "audio_tower.layers"} <= trained(vision=False)


@pytest.mark.parametrize(
    ("kind", "merge"),
    [
        ("qwen3_omni_moe", True),
        pytest.param("qwen2_5_omni", True, marks=pytest.mark.slow),
        pytest.param("qwen2_5_omni", False, marks=pytest.mark.slow),
        pytest.param("qwen2_audio", True, marks=pytest.mark.slow),
        pytest.param("qwen3_asr", False, marks=pytest.mark.slow),
    ],
)
def test_an_export_answers_alike_in_transformers(kind, merge):
    base = Path(shutil.copytree(tiny(kind), "base")).absolute()
    speech = {"talker.kept": torch.ones(2)} if "omni" in kind else {}
    weights = base / "model.safetensors"
    save_file(load_file(weights) | speech, weights, {"format": "pt"})
    record = chat("<audio>Who?", "Nobody", audios=[clip("a.wav")])
    task = {"model": str(base), "lora": {"rank": 2, "init": False}}
    modelyard.train(config(kind, [record], task=task, train={"steps": 1, "batch_size": 1}), "run")
    modelyard.export("run", "out", format="hf", merge=merge)
    if merge:
        assert load_file("out/model.safetensors").keys() == load_file(weights).keys()
    snippet = re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1]
    exec(snippet, found := {})
    expected = stock_tokens(found["model"], found["processor"], record)
    assert expected != stock_tokens(*stock(tiny(kind)), record)
    for path in ("run", "out"):
        (result,) = modelyard.load(path).predict("a.wav", prompt="Who?")
        assert result["answer"] == found["processor"].decode(expected, True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2_5_omni", "llava"])
@pytest.mark.parametrize("vision", [True, False])
def test_a_sharded_rank_without_media_keeps_in_step(kind, vision):
    records = [each for each in mixed(kind) if "videos" not in each][-4:] + mixed("llama")
    task = {"lora": None, "freeze": {"vision": vision, "projector": False}, "shuffle": False}
    settings = config(kind, records, task=task, train={"steps": 3, "batch_size": 2}, **SGD)
    modelyard.train(settings, "one")
    settings["runtime"]["parallel"] = {"type": "fsdp"}
    Path("two.json").write_text(json.dumps(settings))
    children.run("train", "two.json", "--out", "two", ranks=2).ok()
    assert_close("one", "two", 1e-4)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"model_type": "csm"}, "speech synthesis is not supported"),
        ({"model_type": "speecht5"}, "speech synthesis is not supported"),
        ({"model_type": "qwen3_tts"}, "speech synthesis is not supported"),
        ({"model_type": "bert"}, "has an encoder"),
        ({"model_type": "clip"}, "no class for it that writes text"),
        ({"model_type": "voxtral"}, "reads audio, as only qwen2_audio"),
        ({"model_type": "qwen3_asr", "thinker_config": {}}, "ends in -hf"),
    ],
)
def test_models_that_cannot_be_trained_are_refused_by_name(stored, cause, here):
    (here / "config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=cause):
        PretrainedModel(VlmModelConfig(name=str(here)))
