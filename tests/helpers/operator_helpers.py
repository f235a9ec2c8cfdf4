"""Tiny random models in the folder layouts of the real ones, and tiny data in pOps' layouts."""

import functools
import io
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

WIDTH = 16
TOWER = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 16}
_KEPT = tempfile.TemporaryDirectory()


def scratch(name):
    """A folder that lasts as long as the process, for what several test files share."""
    (folder := Path(_KEPT.name, name)).mkdir()
    return folder


def tokenizer():
    from transformers import CLIPTokenizer

    letters = [*string.ascii_lowercase, *(f"{each}</w>" for each in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[], model_max_length=77)


def text_config():
    from transformers import CLIPTextConfig

    ids = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return CLIPTextConfig(**TOWER, **ids, vocab_size=54, projection_dim=WIDTH)


def peer_prior(seed=0, layers=2):
    from diffusers import PriorTransformer

    torch.manual_seed(seed)
    prior = PriorTransformer(2, 8, layers, WIDTH)
    with torch.no_grad():
        for name in ("positional_embedding", "prd_embedding", "clip_mean"):
            getattr(prior, name).normal_(std=0.3)
        prior.clip_std.uniform_(0.5, 1.5)
    return prior


@functools.cache
def kandinsky(seed=0):
    """A prior's repository, with its encoders."""
    import transformers as library

    folder = scratch(f"kandinsky-{seed}")
    peer_prior(seed).save_pretrained(folder / "prior")
    vision = library.CLIPVisionConfig(**VISION, projection_dim=WIDTH)
    library.CLIPVisionModelWithProjection(vision).save_pretrained(folder / "image_encoder")
    library.CLIPTextModelWithProjection(text_config()).save_pretrained(folder / "text_encoder")
    tokenizer().save_pretrained(folder / "tokenizer")
    library.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder / "image_processor")
    return folder


@functools.cache
def decoder(levels=1):
    import diffusers as library

    torch.manual_seed(0)
    unet = library.UNet2DConditionModel(
        out_channels=8,
        addition_embed_type="image",
        down_block_types=("SimpleCrossAttnDownBlock2D",),
        up_block_types=("SimpleCrossAttnUpBlock2D",),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        encoder_hid_dim=WIDTH,
        encoder_hid_dim_type="image_proj",
        cross_attention_dim=8,
        attention_head_dim=4,
    )
    movq = library.VQModel(
        block_out_channels=(32,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        latent_channels=4,
        num_vq_embeddings=64,
        norm_type="spatial",
    )
    scheduler = library.DDPMScheduler(variance_type="learned_range")
    library.KandinskyV22Pipeline(unet, scheduler, movq).save_pretrained(
        folder := scratch(f"decoder-{levels}")
    )
    return folder


def noise(seed, size=(40, 32)):
    """An image of a few coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return Path(path)


def plain(folder, count, seed=100):
    for number in range(count):
        save(noise(seed + number), Path(folder, f"tea_pot_{'xyzuvw'[number % 6]}_{number}.jpg"))
    return Path(folder)


def layout(mode, folder, count=6):
    """Examples of `count` objects, as pOps keeps them."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    alpha = np.zeros((32, 40), np.uint8)
    alpha[8:24, 10:30] = 255
    rows = []
    for n in range(count):
        if mode == "texture":
            for turn, name in enumerate(("base", "wood")):
                save(noise(2 * n + turn), folder / f"{n}/{name}.jpg")
            save(Image.fromarray(alpha[4:28, 4:36]), folder / f"{n}/mask.png")
            (folder / f"{n}/box.json").write_text('{"x1": 4, "y1": 4, "x2": 36, "y2": 28}')
        elif mode == "scene":
            save(noise(n), folder / f"{n}.jpg")
            np.save(folder / f"{n}{'_inpainted' * (n % 2)}.npy", alpha)
            if n % 2:
                save(noise(50 + n), folder / f"{n}_inpainted.jpg")
        elif mode == "union":
            save(noise(n), folder / f"{n}.jpg")
            for turn in range(2):
                (cutout := noise(50 + 2 * n + turn)).putalpha(Image.fromarray(alpha))
                save(cutout, folder / f"{n}_OBJ_{turn}.png")
        elif mode == "clothes":
            classes = np.zeros((140, 80), np.uint8)
            classes[:10, :20], classes[10:75, 5:70], classes[75:, 5:70] = 1, 4, 6
            images = {"image": noise(n, (80, 140)), "mask": Image.fromarray(classes)}
            rows.append({name: {"bytes": png(image)} for name, image in images.items()})
        elif mode == "table":
            for turn in range(2):
                names = f"a{n}.png", f"b{turn}.png", f"t{n}{turn}.png"
                first, second = noise(n), noise(50 + turn)
                for name, image in zip(
                    names, (first, second, Image.blend(first, second, 0.5)), strict=True
                ):
                    save(image, folder / name)
                rows.append(",".join(names))
    if mode == "instruct":
        plain(folder, count, seed=0)
    elif mode == "table":
        (folder / "train.csv").write_text("\n".join(["object,texture,target", *rows]))
    elif mode == "clothes":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    return folder


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def config(mode="table", data="data", new=False, **task):
    """Writes a config, and the data unless it is there."""
    if not Path(data).exists():
        layout(mode, data)
    models = {"model": str(kandinsky())}
    if new:
        models = {"model": {"width": 16, "heads": 2}, "encoder": str(kandinsky())}
    task = {"views": 2, "sampling": {"steps": 3}, "previews": 1, **models, **task}
    sections = {
        "task": {"type": "operator", "mode": mode, "data": str(data), **task},
        "train": {"steps": 4, "batch_size": 4, "log_every": 2},
        "optimizer": {"lr": 1e-3, "eps": 1e-4},
        "runtime": {"threads": 1, "device": "cpu", "precision": "fp32"},
    }
    (path := Path(data).with_suffix(".yaml")).write_text(json.dumps(sections))
    return path


def cli(*arguments):
    """The command's exit status, in this process."""
    from modelyard.cli.main import _run

    return _run(list(map(str, arguments)))
