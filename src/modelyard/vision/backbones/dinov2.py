"""Meta's DINOv2 weights in timm's ViT, so that the default backbone needs no extra."""

import torch
from safetensors.torch import load_file
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import nn

from modelyard import hub

ARCHITECTURES = {
    f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")
}

_RENAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def load_pretrained(model: nn.Module, hub_id: str) -> None:
    weights = {}
    for name, tensor in load_file(hub.fetch_file(hub_id, "model.safetensors")).items():
        for theirs, ours in _RENAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = tensor
    del weights["embeddings.mask_token"]  # used in pretraining only
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    # The filter resamples the position embedding to the model's image size.
    model.load_state_dict(checkpoint_filter_fn(weights, model, antialias=False))
