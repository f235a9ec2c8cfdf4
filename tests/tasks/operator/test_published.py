"""The manual's first commands, with tiny models on a stand-in for the Hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from operator_helpers import decoder, kandinsky, layout, noise, peer_prior, save
from PIL import Image
from standin_hub import serving

# The Hub's client reads its address once, at import. So the commands run in one child.
CHILD = """
import json, sys
from modelyard.cli.main import _run
for words in json.loads(sys.argv[1]):
    print("status", _run(words), flush=True)
"""
PRIOR, DECODER = (f"kandinsky-community/kandinsky-2-2-{part}" for part in ("prior", "decoder"))


@pytest.fixture
def hub(here):
    root = here / "hub"
    shutil.copytree(kandinsky(), root / PRIOR)
    shutil.copytree(decoder(levels=5), root / DECODER)
    for seed, name in enumerate(["texturing", "scene", "union", "instruct"], 1):
        (folder := root / "pOpsPaper/operators/models" / name).mkdir(parents=True)
        tensors = {
            k: v for k, v in peer_prior(seed).state_dict().items() if "clip_mean" != k != "clip_std"
        }
        torch.save(tensors, folder / "learned_prior.pth")
    save(noise(0), "a.jpg"), save(noise(1), "b.jpg")
    return root


def run(hub, *commands):
    with serving(hub) as (address, fetched):
        own = {"HF_ENDPOINT": address, "HF_HOME": str(hub.with_name("home")), "NO_PROXY": "*"}
        others = {
            k: v for k, v in os.environ.items() if not k.lower().startswith(("hf_", "no_proxy"))
        }
        own |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, "-c", CHILD, json.dumps(commands)]
        child = subprocess.run(command, env=others | own, capture_output=True, text=True)
    assert child.stdout.count("status 0") == len(commands), child.stderr
    return child.stderr, fetched


def test_published_operators_and_the_starter_end_in_pictures(hub):
    layout("table", "pairs")
    brief = ["train.steps=2", "task.previews.decoder.steps=1", "task.previews.decoder.size=64"]
    said, fetched = run(
        hub,
        ["compose", "texture(a.jpg, b.jpg)", "--to", "out"],
        ["compose", 'scene(instruct(a.jpg, "old"), b.jpg)', "--to", "plain", "--decoder", "none"],
        ["compose", "texture(a.jpg, b.jpg)", "--json", "--steps=1", "--seed=0", "--seed=1"],
        ["init", "operator"],
        ["train", "operator.yaml", *brief, "task.previews.count=1", "--out", "run"],
        ["predict", "run", "a.jpg", "b.jpg", "--to", "own"],
    )
    for folder in ("out", "own"):
        (picture,) = Path(folder).glob("*.png")
        assert Image.open(picture).size == (512, 512)
    assert json.loads(Path("out/predictions.jsonl").read_text())["guidance"] == 8
    assert not list(Path("plain").glob("*.png"))
    assert "Results are decoded." in Path("run/report.html").read_text()
    assert f"With --to DIR, {DECODER} draws it." in said and "the same for every seed" in said
    assert "No decoder is known" not in said and "kernels" not in said
    operators = [name.split("/")[3] for name in fetched if name.startswith("pOps")]
    assert operators == ["texturing", "scene", "instruct"] and len(set(fetched)) == len(fetched)


@pytest.mark.slow
def test_without_the_decoder_the_embedding_is_still_written(hub):
    shutil.rmtree(hub / DECODER)
    said, _ = run(hub, ["compose", "union(a.jpg, b.jpg)", "--to", "out"])
    assert "saved as embeddings only" in said and list(Path("out").glob("*.safetensors"))
