"""Tiny random detectors and segmenters, saved as transformers saves them."""

import torch
import transformers


def tiny_detr(kind, folder="model", labels=("person", "dog")):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone,
        id2label=dict(enumerate(labels)),
        d_model=128,
        num_queries=6,
        init_std=0.2,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
    )
    model = kind(config).eval()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def tiny_sam(folder="sam"):
    """Its images are resized by their long side, and padded."""
    torch.manual_seed(0)
    sizes = {"image_size": 64, "patch_size": 4}
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 8}
    config = transformers.SamConfig(
        vision_config=sizes | vision | {"output_channels": 32, "num_pos_feats": 16},
        prompt_encoder_config=sizes | {"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 8, "num_attention_heads": 1},
        initializer_range=0.3,
    )
    config.vision_config.initializer_range = 0.3
    model = transformers.SamModel(config).eval()
    images = transformers.SamImageProcessor(
        size={"longest_edge": 64}, pad_size={"height": 64, "width": 64}
    )
    model.save_pretrained(folder)
    images.save_pretrained(folder)
    return model, transformers.SamProcessor(images)
