"""Tiny data in FDH's format, and a tiny GAN for it."""

import copy
import io
import pickle
import re
import tarfile

import numpy as np
import torch
from PIL import Image

from modelyard.engine.learner import Learner
from modelyard.tasks.inpaint.model.networks import Gan

POSED = {"type": "triagan", "keypoints": tuple(range(17)), "limbs": True, "outline": True}
VERTICES = 50
TWINS = np.arange(VERTICES)[::-1].copy()


def encode(suffix, array):
    data = io.BytesIO()
    if suffix.endswith(".npy"):
        np.save(data, array)
    else:
        Image.fromarray(array).save(data, "PNG")
    return data.getvalue()


def write_tar(path, samples):
    """`samples` maps each key to arrays or bytes by suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for key, sample in samples.items():
            for suffix, value in sample.items():
                data = value if isinstance(value, bytes) else encode(suffix, value)
                info = tarfile.TarInfo(f"{key}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return path


def body(seed, size=(16, 8)):
    rng, (height, width) = np.random.default_rng(seed), size
    person = np.zeros(size, bool)
    person[height // 4 + seed % 3 : -height // 4, width // 4 : width // 2 + 1] = True
    return {
        "image.png": rng.integers(0, 256, (*size, 3), np.uint8),
        "mask.png": ~person,
        "maskrcnn_mask.png": ~person | (rng.random(size) < 0.2),
        "E_mask.png": person,
        "vertices.npy": rng.integers(0, VERTICES, size).astype(np.int16),
        "keypoints.npy": rng.uniform(-0.2, 1.2, (17, 3)).astype(np.float32),
    }


def fdh(folder, size=(16, 8), symmetry=True):
    """10 training crops in two shards, and 5 for validation."""
    shards = {"train/out-000000": range(7), "train/out-000001": range(7, 10)}
    for name, seeds in (shards | {"val/out-000000": range(10, 15)}).items():
        write_tar(folder / f"{name}.tar", {f"{n:03}": body(n, size) for n in seeds})
    table = torch.randn(VERTICES, 16, generator=torch.Generator().manual_seed(0))
    torch.save(table, folder / "embed_map.torch")
    if symmetry:
        pickled = pickle.dumps({"vertex_transforms": TWINS})
        (folder / "symmetry_smpl_27554.pkl").write_bytes(pickled)
    return folder


def watch_steps(monkeypatch):
    """Two lists, which each step adds to: the model before it, and its batch."""
    models, batches, step = [], [], Learner.step

    def watched(self, number, plan, taken, share):
        models.append(copy.deepcopy(self.model))
        batches.append(taken["train"][0].batch)
        return step(self, number, plan, taken, share)

    monkeypatch.setattr(Learner, "step", watched)
    return models, batches


def tiny(data, **task):
    """A config that needs no pretrained network."""
    generator = {"width": 2, "z_size": 6, "w_size": 5} | task.pop("generator", {})
    return {
        "task": {
            "type": "anonymize",
            "data": data if isinstance(data, dict) else str(data),
            "generator": generator,
            "discriminator": {"width": 2, "min_size": 8, "group": 2},
            "metrics": {"during": []},
            "loss": {"r1": {"every": 2}},
            **task,
        },
        "train": {"steps": 4, "batch_size": 4, "log_every": 1},
        "evaluation": {"every": 2},
        "runtime": {"threads": 1, "device": "cpu", "precision": "fp32"},
    }


def deepprivacy2_file(path, size=(36, 20), entries=(), **settings):
    """Saves a random generator as DeepPrivacy2 would, and returns it."""
    torch.manual_seed(0)
    settings = {"width": 2, "z_size": 6, "w_size": 5, "round_keypoints": True} | settings
    card = {"size": size, "embed_map": [1, 16], "generator": settings}
    generator = Gan(card, discriminator=False).generator.eval()
    for parameter in generator.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    names = {
        r"mapping\.first": "style_net.fc0",
        r"mapping\.second": "style_net.fc1",
        r"^stem": "from_rgb",
        r"\.first": ".conv0",
        r"\.second": ".conv1",
        r"\.scale": ".affine",
        r"\.shift": ".affine_beta",
        r"noise$": "noise_const",
        r"bridges\.(\d)": lambda found: f"unet_block{int(found[1]) + 1}",
        r"^middle": "middle_blocks",
    }
    if settings.get("type") == "triagan":
        names[r"^(..coder)"] = r"\1.layers"
        names[r"^(middle_blocks|to_rgb)"] = r"decoder.\1"
        names[r"unet_block(\d)"] = r"decoder.unet_layers.\1.0"
    state = {"style_net.w_avg": torch.ones(5), "encoder.1.skip.resample_filter": torch.ones(4, 4)}
    for name, tensor in generator.state_dict().items():
        for ours, theirs in names.items():
            name = re.sub(ours, theirs, name)
        state[name] = tensor
    torch.save({"EMA_generator": state, **dict(entries)}, path)
    return generator
