"""Tiny random models with their processors, conversations, and plain transformers' answers."""

import functools
import json
import re
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import modelyard
from modelyard.data.loader import load
from modelyard.data.sampler import Request, Slot
from modelyard.tasks.vlm.task import VlmTask

_FOLDER = tempfile.TemporaryDirectory()
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO"
    "{% elif part.type == 'audio' %}CLIP"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<pad>", "<|begin_of_text|>", "<|eot_id|>"),
    *("<|start_header_id|>", "<|end_header_id|>"),
]
_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TILES = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<img>"}
_TOWER = {"hidden_size": 16, "intermediate_size": 24}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_INTERN = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
_INTERN |= {"context_image_token": "<IMG_CONTEXT>"}
_SOUND = {"audio_bos_token": "<|audio_bos|>", "audio_token": "<|AUDIO|>"}
_SOUND |= {"audio_eos_token": "<|audio_eos|>"}
_SIGHT = {"vision_bos_token": "<|vision_bos|>", "vision_eos_token": "<|vision_eos|>"}
_SIGHT |= {"image_token": "<|IMAGE|>", "video_token": "<|VIDEO|>"}
LLAVA_LIKE = ("gemma3", "llava", "llava_next", "internvl")
OMNI = ("qwen2_5_omni", "qwen3_omni_moe")
HEARING = ("qwen2_audio", "qwen3_asr", *OMNI)


def _tokenizer(special=(), **options):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*_SPECIAL, *special])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<pad>", **options
    )


def _text(tokenizer, **options):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "pad_token_id": None}
    return sizes | tokens | {"eos_token_id": tokenizer.eos_token_id, **options}


def _qwen(kind):
    tokenizer, third = _tokenizer(_QWEN), kind.startswith("qwen3")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    text = _text(tokenizer, rope_parameters=rope, **(_EXPERTS if "moe" in kind else {}))
    patch = {"patch_size": 16 if third else 14}
    vision = {**_TOWER, **patch, "depth": 2, "num_heads": 2, "out_hidden_size": 24}
    if third:
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    elif kind == "qwen2_vl":
        vision = {"depth": 1, "num_heads": 2, "embed_dim": 16, "hidden_size": 24}
    else:
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
    names = ["vision_start", "vision_end", "image", "video"]
    ids = {f"{n}_token_id": tokenizer.vocab[token] for n, token in zip(names, _QWEN, strict=True)}
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    options = {**patch, "size": {"shortest_edge": 28 * 28, "longest_edge": 2**24}}
    videos = (hf.Qwen3VLVideoProcessor if third else hf.Qwen2VLVideoProcessor)(**options)
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    template = template.replace("VIDEO", "<|vision_start|><|video_pad|><|vision_end|>")
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")
    images = hf.Qwen2VLImageProcessor(**options)
    return config, getattr(hf, f"{name}Processor")(images, tokenizer, videos, template)


def tiled(kind, text=(), tower=(), scale=2):
    tower = {**_SIGLIP, "image_size": 32, **dict(tower)}
    side, tokens = tower["image_size"], (tower["image_size"] // tower["patch_size"] // scale) ** 2
    tokenizer = _tokenizer(_TILES)
    config = hf.AutoConfig.for_model(
        kind,
        text_config=_text(tokenizer, model_type="llama", **dict(text)),
        vision_config=tower,
        image_token_id=tokenizer.vocab["<image>"],
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=scale,
    )
    sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    template = _TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(**sizes), tokenizer, tokens, template
    )


def _gemma():
    tokenizer = _tokenizer(_GEMMA.values(), extra_special_tokens=_GEMMA)
    config = hf.Gemma3Config(
        text_config=_text(tokenizer, sliding_window=16),
        vision_config={**_SIGLIP, "image_size": 32},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.vocab[token] for name, token in _GEMMA.items()},
    )
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    template = _TEMPLATE.replace("IMAGE", "<start_of_image>")
    return config, hf.Gemma3Processor(images, tokenizer, template, 4)


def _llava(kind):
    tokenizer, side = _tokenizer(["<image>"]), {"height": 16, "width": 16}
    grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]} if kind == "llava_next" else {}
    config = hf.AutoConfig.for_model(
        kind,
        text_config=_text(tokenizer, model_type="llama"),
        vision_config={**_SIGLIP, "num_hidden_layers": 2, "image_size": 16},
        image_token_index=tokenizer.vocab["<image>"],
        **grids,
    )
    images = hf.LlavaNextImageProcessor if grids else hf.CLIPImageProcessor
    return config, (hf.LlavaNextProcessor if grids else hf.LlavaProcessor)(
        images(size={"shortest_edge": 16}, crop_size=side, **grids),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        chat_template=_TEMPLATE.replace("IMAGE", "<image>"),
        num_additional_image_tokens=1,
    )


def _internvl():
    tokenizer = _tokenizer(_INTERN.values(), extra_special_tokens=_INTERN)
    config = hf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config={**_SIGLIP, "image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=tokenizer.vocab["<IMG_CONTEXT>"],
        image_seq_length=4,
    )
    size = {"height": 32, "width": 32}
    images = hf.GotOcr2ImageProcessor(size=size, max_patches=2)
    template = _TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>").replace("VIDEO", "<video>")
    videos = hf.InternVLVideoProcessor(size=size)
    return config, hf.InternVLProcessor(images, tokenizer, videos, 4, template)


def hearing(kind, text=(), tower=(), mels=16):
    """The config and processor of a model that reads audio. Its extractor's window is 2 seconds."""
    marks = _SOUND | (_SIGHT if kind in OMNI else {})
    tokenizer = _tokenizer(marks.values(), extra_special_tokens=marks)
    ids = {name: tokenizer.vocab[token] for name, token in marks.items()}
    template = _TEMPLATE.replace("CLIP", "".join(_SOUND.values()))
    for name in ("IMAGE", "VIDEO"):
        template = template.replace(name, f"<|vision_bos|><|{name}|><|vision_eos|>")
    text = _text(tokenizer, **dict(text))
    sound = {"num_mel_bins": mels, "d_model": 16, "encoder_ffn_dim": 24, "encoder_layers": 1}
    sound |= {"encoder_attention_heads": 2, "output_dim": text["hidden_size"]}
    sound |= {"downsample_hidden_size": 4, "max_source_positions": 100, **dict(tower)}
    extractor = hf.Qwen3ASRFeatureExtractor if kind == "qwen3_asr" else hf.WhisperFeatureExtractor
    extractor = extractor(feature_size=mels, chunk_length=2)
    if kind not in OMNI:
        token = "audio_token_id" if kind == "qwen3_asr" else "audio_token_index"
        config = hf.AutoConfig.for_model(
            kind, text_config=text, audio_config=sound, **{token: ids["audio_token"]}
        )
        config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
        processor = hf.Qwen3ASRProcessor if kind == "qwen3_asr" else hf.Qwen2AudioProcessor
        return config, processor(extractor, tokenizer, template)
    third = kind == "qwen3_omni_moe"
    like, its = _qwen("qwen3_vl_moe" if third else "qwen2_5_vl")
    text |= {"rope_parameters": like.text_config.rope_parameters, **(_EXPERTS if third else {})}
    thinker = {"text_config": text, "audio_config": sound}
    thinker["vision_config"] = like.vision_config.to_diff_dict()
    del thinker["vision_config"]["model_type"]
    for name in ("audio", "image", "video"):
        thinker[f"{name}_token_{'id' if third else 'index'}"] = ids[f"{name}_token"]
    for name in ("audio", "vision"):
        thinker[f"{name}_start_token_id"] = ids[f"{name}_bos_token"]
        thinker[f"{name}_end_token_id"] = ids[f"{name}_eos_token"]
    config = hf.AutoConfig.for_model(kind, thinker_config=thinker, enable_audio_output=False)
    processor = hf.Qwen3OmniMoeProcessor if third else hf.Qwen2_5OmniProcessor
    return config, processor(
        its.image_processor, its.video_processor, extractor, tokenizer, template
    )


def _auto(config):
    if config.model_type in HEARING:
        return hf.AutoModelForMultimodalLM
    has_vision = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM


def described(kind):
    """The config and the processor of a tiny model with this `model_type`."""
    if "_vl" in kind:
        config, processor = _qwen(kind)
    elif kind in ("idefics3", "smolvlm"):
        config, processor = tiled(kind)
    elif kind == "gemma3":
        config, processor = _gemma()
    elif kind in LLAVA_LIKE:
        config, processor = _internvl() if kind == "internvl" else _llava(kind)
    elif kind in HEARING:
        config, processor = hearing(kind)
    else:
        processor = _tokenizer(chat_template=_TEMPLATE)
        options = {"llama": {"tie_word_embeddings": True}, "qwen3_moe": _EXPERTS}
        options |= {"mistral": {"sliding_window": None}, "gemma2": {"sliding_window": 8}}
        config = hf.AutoConfig.for_model(kind, **_text(processor, **options.get(kind, {})))
    return config, processor


@functools.cache
def tiny(kind, **sizes):
    """The folder of a random model with this `model_type`. `sizes` change its decoder."""
    config, processor = described(kind)
    config.get_text_config().update(sizes)
    torch.manual_seed(0)
    model = _auto(config).from_config(config)
    with torch.no_grad():  # large enough that every position and image matters
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    folder = Path(_FOLDER.name, "-".join(map(str, [kind, *sizes.values()])))
    hf.logging.disable_progress_bar()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if kind == "qwen2_5_omni":
        torch.save({}, folder / "spk_dict.pt")
    return str(folder)


def stock(folder):
    """The model and the processor, as anyone loads them."""
    config = hf.AutoConfig.from_pretrained(folder)
    model = _auto(config).from_pretrained(folder)
    return getattr(model, "thinker", model), hf.AutoProcessor.from_pretrained(folder)


def picture(name, width=64, height=56):
    pixels = np.random.default_rng(list(name.encode())).integers(256, size=(height, width, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(name)
    return name


def clip(name, seconds=0.7):
    """Noise that swells, in 16 bits at 16 kHz."""
    length = round(seconds * 16000)
    noise = np.random.default_rng(list(name.encode())).uniform(-1, 1, length)
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, 16000, length, "NONE", ""))
        file.writeframes((noise * np.geomspace(30, 30000, length)).astype("<i2").tobytes())
    return name


def _samples(name):
    with wave.open(name) as file:
        return np.frombuffer(file.readframes(-1), "<i2").astype(np.float32) / 2**15


def chat(*turns, **fields):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
    return {"messages": messages, **fields}


def mixed(kind):
    """Text alone, several turns, a repeated image, two images, and any video or audio it reads."""
    records = [chat("Add 1 and 2", "3"), chat("Add 1 and 5", "6", "And 4?", "Ten, in all")]
    if "_vl" in kind or kind in ("idefics3", "smolvlm", *LLAVA_LIKE, *OMNI):
        a, b = picture("a.png"), picture("b.png", 120, 56)
        records += [
            chat("<image>What is it?", "Noise", images=[a]),
            chat("<image>What for?", "A test", images=[a]),
            chat("<image>What is it?", "More", "And <image>?", "Less", images=[b, a]),
        ]
    if kind in HEARING:
        one, other = clip("one.wav"), clip("other.wav", 1.2345)
        records.append(chat("<audio>Who?", "Nobody", audios=[other]))
        if kind != "qwen3_asr":
            records.append(chat("A <audio>", "No", "<audio>Or?", "Yes", audios=[one, other]))
        if kind in OMNI:
            records.append(chat("<audio>Like <image>?", "A bit", audios=[one], images=[b]))
    if "_vl" in kind or kind in ("internvl", *OMNI):
        frames = [picture(f"{number}.png", 64, 64) for number in range(4)]
        records.append(chat("<video>Like <image>?", "No", videos=[frames], images=[b]))
    return records


def config(kind, records, val=None, task=(), **sections):
    data = {"train": "train.jsonl", **({"val": "val.jsonl"} if val else {})}
    for name, rows in (("train", records), ("val", val or ())):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"type": "vlm", "model": tiny(kind), "answers": {"max_new_tokens": 5}, **dict(task)}
    task["data"] = data | task.get("data", {})
    runtime = {"threads": 1, "device": "cpu", "precision": "fp32", **sections.pop("runtime", {})}
    return {"task": task, "runtime": runtime, **sections}


def opened(kind, records, **task):
    return VlmTask(modelyard.load_config(config(kind, records, task=task)))


def built(kind, records, **task):
    vlm = opened(kind, records, **task)
    vlm.model = vlm.build(load=True)
    return vlm


def batch_of(vlm, indices=None):
    stream = vlm.streams()["train"]
    slots = [Slot(index, 0) for index in indices or range(len(stream))]
    return next(load(stream, [Request(slots)])).batch


def losses(vlm, indices=None):
    return vlm.plan(0)[0].terms[0].loss(batch_of(vlm, indices))


def stock_inputs(processor, record, prompt=False):
    """One conversation through the stock processor, with the replies as labels."""
    tokenizer, messages = getattr(processor, "tokenizer", processor), record["messages"]
    options = {}
    if processor is not tokenizer:
        kinds = {f"<{kind}>": {"type": kind} for kind in ("image", "video", "audio")}
        messages = [
            m | {"content": [kinds.get(p, {"type": "text", "text": p}) for p in parts if p]}
            for m in messages
            for parts in [re.split("(<image>|<video>|<audio>)", m["content"])]
        ]
    if images := record.get("images"):
        options["images"] = [[Image.open(name) for name in images]]
    if hasattr(processor, "feature_extractor"):
        options["audio"] = list(map(_samples, record.get("audios", ()))) or None
        options["sampling_rate"] = 16000
    for frames in record.get("videos", ()):
        facts = {"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
        options |= {"videos": [[Image.open(name) for name in frames]], "video_metadata": [facts]}
        options["do_sample_frames"] = False
    text = processor.apply_chat_template(
        messages[:-1] if prompt else messages, add_generation_prompt=prompt, tokenize=False
    )
    inputs = dict(processor(text=[text], return_tensors="pt", **options))
    if not prompt:
        ids = inputs["input_ids"]
        letters = "".join(map(chr, ids[0].tolist()))
        start, end = (
            re.escape("".join(map(chr, tokenizer.encode(mark))))
            for mark in ("<|im_start|>assistant\n", "<|im_end|>\n")
        )
        inputs["labels"] = torch.full_like(ids, -100)
        for reply in re.finditer(f"{start}(.*?{end})", letters, re.DOTALL):
            inputs["labels"][0, slice(*reply.span(1))] = ids[0, slice(*reply.span(1))]
    return inputs


def stock_losses(model, processor, records):
    """Each record's summed loss, and its number of labels."""
    inputs = [stock_inputs(processor, record) for record in records]
    counts = [int((each["labels"] >= 0).sum()) for each in inputs]
    return [model(**each).loss * n for each, n in zip(inputs, counts, strict=True)], counts


def stock_tokens(model, processor, record, most=5):
    inputs = stock_inputs(processor, record, prompt=True)
    output = model.generate(**inputs, max_new_tokens=most, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def stock_answer(model, processor, record, most=5):
    tokens = stock_tokens(model, processor, record, most)
    return processor.decode(tokens, skip_special_tokens=True).strip()
