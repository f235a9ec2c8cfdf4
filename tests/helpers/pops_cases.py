"""Tiny cases that pOps and modelyard both run, with the same weights, images and noise."""

import shutil

import garden_cases
import numpy as np
import torch
from operator_helpers import WIDTH, kandinsky, noise
from safetensors.torch import load_file, save_file

STEPS, SEED, TEXT, GOAL = 3, 18, "rusty", "A rusty tea pot"
FILE = {"lr": 1e-3, "adam_epsilon": 1e-4, "mixed_precision": "no", "max_train_steps": STEPS}
CASES = {
    **{mode: {"mode": mode} for mode in ("texture", "scene", "union", "instruct", "clothes")},
    "first_layer": {"mode": "texture", "training_mode": "1_layers", "adam_weight_decay": 0.1},
}
GUIDANCE = (1, 8)
TIMESTEPS = (700, 20, 999)


def repository(folder):
    """Kandinsky 2.2's prior in its published layout, with weights that are the same everywhere."""
    import diffusers

    shutil.copytree(kandinsky(), folder)
    for file in folder.glob("*/*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            values = garden_cases.generator(name).uniform(-0.4, 0.4, tensor.shape)
            is_scale = name == "clip_std" or ("norm" in name and name.endswith("weight"))
            tensors[name] = torch.tensor(values + is_scale, dtype=torch.float32)
        save_file(tensors, file, {"format": "pt"})
    scheduler = diffusers.UnCLIPScheduler(prediction_type="sample", clip_sample_range=10)
    scheduler.save_pretrained(folder / "scheduler")
    return folder


def images(mode, step):
    """The inputs, and then the target."""
    count = {"instruct": 1, "clothes": 12}.get(mode, 2)
    inputs = [noise(20 * step + number) for number in range(count)]
    return [*inputs, inputs[0] if mode == "instruct" else noise(99 - step)]


def dropped(mode, step):
    """Whether the first input is dropped, and whether the rest are."""
    return (step == 1, step == 2) if mode == "texture" else (step == 1, step == 1)


def diffusion_noise(step):
    return torch.tensor(garden_cases.generator(f"noise {step}").randn(WIDTH), dtype=torch.float32)


def summary(tensors):
    """The joint norm of named tensors, and two weighted sums of them."""
    names = sorted(name for name in tensors if not name.startswith("clip_"))
    flat = np.concatenate([tensors[name].detach().double().numpy().ravel() for name in names])
    weights = garden_cases.generator("summary").randn(2, len(flat))
    return [float(np.linalg.norm(flat)), *(weights @ flat).tolist()]
