"""A tiny Qwen3-ASR learns spoken digits from random weights. It needs espeak-ng, and no DATA."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf
from harness import MODELYARD, SMOKE, main, measure
from results import record
from tokenizers import Tokenizer, models

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# espeak-ng's voice variants, and its speeds in words a minute. The splits share neither.
SPEAKERS = {
    "train": (["m1", "m2", "m3", "m4", "m6", "m8", "f1", "f3", "f5", "klatt"], [140, 170, 200]),
    "val": (["m5", "m7", "f2", "f4", "klatt2"], [155, 185]),
}
MARKS = {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
MARKS |= {"audio_token": "<|audio_pad|>", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
MELS, WIDTH = 40, 64


def speak(folder: Path, split: str) -> Path:
    """The clips, and their records as MindSpeed-MM lays them out."""
    voices, speeds = SPEAKERS[split]
    lines = []
    for voice, speed, word in itertools.product(voices[: 1 if SMOKE else None], speeds, WORDS):
        name = f"{voice}-{speed}-{word}.wav"
        options = ["-v", f"en-us+{voice}", "-s", str(speed), "-w", str(folder / name)]
        subprocess.run(["espeak-ng", *options, word], check=True)
        lines.append(json.dumps({"audio": name, "text": word}) + "\n")
    (path := folder / f"{split}.jsonl").write_text("".join(lines))
    return path


def random_model(folder: Path) -> Path:
    """Each word is a token."""
    vocabulary = [*WORDS, "system", "user", "assistant", "\n", "?"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "?"))
    core.add_tokens(vocabulary)
    core.add_special_tokens(["<|im_start|>", *MARKS.values()])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, **MARKS)
    text = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": WIDTH // 4}
    tower = {"d_model": WIDTH, "encoder_ffn_dim": 2 * WIDTH, "encoder_layers": 1}
    tower |= {"encoder_attention_heads": 4, "downsample_hidden_size": 16, "output_dim": WIDTH}
    config = hf.Qwen3ASRConfig(
        text_config={**text, "vocab_size": len(tokenizer), "tie_word_embeddings": True},
        audio_config={**tower, "num_mel_bins": MELS},
        audio_token_id=tokenizer.audio_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = hf.Qwen3ASRForConditionalGeneration(config)
    # transformers' weights suit a wide model. In this one, the positions would drown the sound.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            std = (2 if ".conv" in name else 1) / weight[0].numel() ** 0.5
            torch.nn.init.normal_(weight, std=std)
    hf.logging.disable_progress_bar()
    model.save_pretrained(folder)
    hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(MELS), tokenizer).save_pretrained(folder)
    return folder


def digits(_data: Path) -> None:
    """Ten spoken digits, scored on voices and speeds that training never heard"""
    if not shutil.which("espeak-ng"):
        sys.exit("vlm_audio needs the program espeak-ng")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        task = {
            "type": "vlm",
            "model": str(random_model(folder / "model")),
            "template": "qwen3_asr",
            "data": {
                split: {"path": str(speak(folder, split)), "formatting": "qwen3_asr"}
                for split in SPEAKERS
            },
            "lora": None,
            "freeze": {"vision": False, "projector": False},
            "answers": {"max_new_tokens": 2, "metrics": ["exact_match"]},
        }
        config = {
            "task": task,
            "train": {"batch_size": 8, **({"steps": 2} if SMOKE else {"epochs": 8})},
            "optimizer": {"lr": 1e-3},
            # The last weights are scored, so that the held-out clips choose nothing.
            "evaluation": {"every": 1000, "final": "last"},
            "runtime": {"precision": "fp32"},
        }
        (path := folder / "digits.json").write_text(json.dumps(config))
        run = measure(*MODELYARD, "train", path)
    answers = run.result["answers"]
    record("exact match", "%", 100 * answers["exact_match"], target="far above 10, which is chance")
    for end in ("low", "high"):
        record(
            f"exact match, {end} end of the 95% interval", "%", 100 * answers[f"exact_match_{end}"]
        )
    record("the whole run", "s", run.seconds)


if __name__ == "__main__":
    main(digits)
