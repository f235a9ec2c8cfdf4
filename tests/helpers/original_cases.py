"""Tiny runs that LLaMA-Factory, TRL and modelyard each make from one LLaMA-Factory file.

The peers import this too, in their own environments, so it does not import modelyard.
"""

import itertools
import json
import re
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook

# Each step has the same four records. The second shows what the first has changed: the gradients
# of LoRA's first factor, and a policy that differs from its reference.
USUAL = {
    "model_name_or_path": "qwen3",
    "do_train": True,
    "stage": "sft",
    "dataset": "questions",
    "template": "qwen3_nothink",
    "lora_rank": 2,
    "per_device_train_batch_size": 4,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "disable_shuffling": True,
    "disable_gradient_checkpointing": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "output_dir": "run",
}
_HALVES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
_IMAGES = {"model_name_or_path": "qwen3_vl", "template": "qwen3_vl_nothink"}
_PACKED = {"cutoff_len": 160, "per_device_train_batch_size": 2}
_DPO = {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.2}
_KTO = {"stage": "kto", "dataset": "verdicts", "kto_chosen_weight": 2, "kto_rejected_weight": 0.5}
_LOW_RANK = {"finetuning_type": "full", "optim": "adamw_torch", "learning_rate": 0.002}
_LOW_RANK |= {"max_steps": 4, "weight_decay": 0.5, "adam_epsilon": 1e-5}
CASES = {
    "pt": {"stage": "pt", "dataset": "texts", "cutoff_len": 24},
    "pt_unpacked": {"stage": "pt", "dataset": "texts", "packing": False},
    "sft": {},
    "accumulated": _HALVES,
    "turns": {"dataset": "talks", "template": "qwen"},
    "mask_history": {"dataset": "talks", "mask_history": True},
    "train_on_prompt": {"dataset": "talks", "train_on_prompt": True},
    "thinking": {"dataset": "talks", "template": "qwen3"},
    "no_thinking": {"dataset": "talks", "template": "qwen3", "enable_thinking": False},
    "llama3": {"dataset": "talks", "template": "llama3", "default_system": "Count."},
    "tools": {"dataset": "calls"},
    "images": {**_IMAGES, "dataset": "pictures"},
    "images_accumulated": {**_IMAGES, **_HALVES, "dataset": "pictures", "image_max_pixels": 3000},
    "packing": {**_PACKED, "packing": True},
    "neat_packing": {**_PACKED, "neat_packing": True},
    "dft": {"use_dft_loss": True},
    "full": {"finetuning_type": "full"},
    "freeze": {"finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True, "additional_target": "lm_head"},
    "pissa": {"pissa_init": True, "pissa_iter": -1},
    "oft": {"finetuning_type": "oft", "oft_block_size": 8},
    "adamw": {
        **{"optim": "adamw_torch", "max_steps": 5, "max_grad_norm": 0.5, "weight_decay": 0.1},
        **{"lr_scheduler_type": "cosine", "warmup_steps": 1},
    },
    "loraplus": {
        "optim": "adamw_torch",
        "learning_rate": 0.002,
        "loraplus_lr_ratio": 8,
        "max_steps": 3,
    },
    "galore": {**_LOW_RANK, "use_galore": True, "galore_rank": 4},
    "apollo": {**_LOW_RANK, "use_apollo": True, "apollo_rank": 4, "apollo_proj": "svd"},
    "apollo_per_tensor": {
        **_LOW_RANK,
        **{
            "use_apollo": True,
            "apollo_rank": 1,
            "apollo_proj": "svd",
            "apollo_scale_type": "tensor",
        },
    },
    "rm": {"stage": "rm", "dataset": "pairs"},
    "dpo": _DPO,
    "dpo_smoothed": {**_DPO, **_HALVES, "dpo_label_smoothing": 0.2},
    "dpo_ftx": {**_DPO, "pref_ftx": 0.5},
    "dpo_full": {**_DPO, "finetuning_type": "full", "learning_rate": 0.002},
    "dpo_images": {**_DPO, **_IMAGES, "dataset": "picture_pairs"},
    "hinge": {**_DPO, "pref_loss": "hinge", "pref_beta": 0.4},  # Some pairs then pass the margin.
    "ipo": {**_DPO, "pref_loss": "ipo"},
    "orpo": {**_DPO, "pref_loss": "orpo"},
    "simpo": {**_DPO, "pref_loss": "simpo", "pref_beta": 2, "simpo_gamma": 0.7},
    "kto": {**_KTO, "learning_rate": 0.1},
}

_QUESTIONS = [
    ("Add 1 and 2", "3"),
    ("Name a colour", "Dark green"),
    ("Hi", "Hello"),
    ("Why?", "So"),
]
_WORSE = ["Twelve", "No", "Go away now", "Just because"]
_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<pad>", "<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|start_header_id|>", "<|end_header_id|>", *_MARKS),
]
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # NumPy never changes its numbers.


def _noise(name, shape):
    return torch.from_numpy(_random(name).standard_normal(tuple(shape)))


def _turn(role, value):
    return {"from": role, "value": value}


def _talk(*texts, **fields):
    return {"conversations": list(map(_turn, itertools.cycle(["human", "gpt"]), texts)), **fields}


def _call(*numbers):
    calls = [{"name": "double", "arguments": {"x": number}} for number in numbers]
    asked = _turn("function_call", json.dumps(calls if calls[1:] else calls[0]))
    turns = [_turn("human", "Double"), asked, _turn("observation", "8"), _turn("gpt", "It is 8")]
    return {"conversations": turns}


def records():
    """Each set's records, by its name."""
    pairs = [
        _talk(question, chosen=_turn("gpt", answer), rejected=_turn("gpt", worse))
        for (question, answer), worse in zip(_QUESTIONS, _WORSE, strict=True)
    ]
    shown = [
        {**_talk(f"<image>{question}"), "images": [f"{number % 3}.png"]}
        for number, (question, _) in enumerate(_QUESTIONS)
    ]
    return {
        "texts": [{"text": f"{question} {answer}. It ends."} for question, answer in _QUESTIONS],
        "questions": [_talk(*pair) for pair in _QUESTIONS],
        "talks": [
            _talk("One?", "1", "Two?", "2", system="Be brief."),
            _talk("Three?", "<think>\nEasy\n</think>\n\n3", "Four?", "4"),
            _talk("Five?", "5", "Six?", "<think>\nHard\n</think>\n\n6"),
            _talk("Seven?", "7"),
        ],
        "calls": [_call(4), _call(1, 2), _call("é"), _talk("Hi", "Hello")],
        "pictures": [
            _talk(f"<image>{question}", answer, images=each["images"])
            for (question, answer), each in zip(_QUESTIONS, shown, strict=True)
        ],
        "pairs": pairs,
        "picture_pairs": [pair | each for pair, each in zip(pairs, shown, strict=True)],
        "verdicts": [_talk(*pair, label=number != 2) for number, pair in enumerate(_QUESTIONS)],
    }


def _write_data(folder):
    folder.mkdir()
    names = {"conversations": "messages", "text": "prompt", "label": "kto_tag"}
    entries = {}
    for name, rows in records().items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
        entries[name] = {
            "file_name": f"{name}.json",
            "formatting": "alpaca" if name == "texts" else "sharegpt",
            "ranking": "pairs" in name,
            "columns": {names.get(field, field): field for field in rows[0]},
        }
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    for number, size in enumerate([(64, 64), (64, 96), (96, 64)]):
        pixels = _random(f"image {number}").randint(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def _write_model(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    tokens = {"bos_token": "<|begin_of_text|>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    processor = hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_CHATML, **tokens)
    text = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 12}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(processor)}
    if folder.name == "qwen3":
        model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**text))
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
        tower = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 24, "depth": 1}
        tower |= {"num_heads": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        names = (f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video"))
        ids = dict(zip(names, processor.convert_tokens_to_ids(_MARKS), strict=True))
        text["rope_parameters"] = rope
        config = hf.Qwen3VLConfig(text_config=text, vision_config=tower, **ids)
        model = hf.Qwen3VLForConditionalGeneration(config)
        sizes = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 2**20}}
        images, videos = hf.Qwen2VLImageProcessor(**sizes), hf.Qwen3VLVideoProcessor(**sizes)
        processor = hf.Qwen3VLProcessor(images, processor, videos, _CHATML)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight")
        parameter.data.copy_(0.2 * _noise(name, parameter.shape) + float(is_scale))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write(folder):
    """The models, the data and each case's file. Their paths count from `folder`."""
    _write_data(folder / "data")
    for kind in ("qwen3", "qwen3_vl"):
        _write_model(folder / kind)
    for name, keys in CASES.items():
        (folder / f"{name}.yaml").write_text(json.dumps(USUAL | keys, indent=0))


def _trained(model):
    """The trained parameters, by names that are the same in every trainer."""
    wrappers = r"pretrained_model\.|base_model\.model\.|\.default|\.modules_to_save"
    return {
        re.sub(r"v_head\.summary|^score", "reward_head", re.sub(wrappers, "", name)): parameter
        for name, parameter in model.named_parameters()
        # LLaMA-Factory's reward has a bias, which cancels in each pair.
        if parameter.requires_grad and name != "v_head.summary.bias"
    }


def start_alike(model):
    """Replace the weights that each trainer draws in its own way."""
    for name, parameter in _trained(model).items():
        if name.endswith(("lora_A.weight", "reward_head.weight")):
            parameter.data.copy_(0.2 * _noise(name, parameter.shape))


@contextmanager
def gradients(get_model):
    """Collects for each step the gradient's norm, and its products with three random vectors."""
    steps = []

    def record(*_):
        found = {name: each.grad.double() for name, each in _trained(get_model()).items()}
        norm = sum(each.square().sum() for each in found.values()).sqrt()
        products = sum(
            _noise(f"direction {name}", (3, each.numel())) @ each.flatten()
            for name, each in found.items()
        )
        steps.append([float(f"{value:.7g}") for value in (norm, *products)])

    with register_optimizer_step_pre_hook(record):
        yield steps


def marked(tokenizer, ids, learnt):
    """The tokens as text, with what is learnt in [[ ]]. The first token is never predicted."""
    tokens = zip(map(int, ids), [False, *map(bool, learnt[1:])], strict=True)
    pieces = []
    for inside, group in itertools.groupby(tokens, lambda token: token[1]):
        text = tokenizer.decode([token for token, _ in group]).replace("<pad>", "")
        pieces.append(f"[[{text}]]" if inside else text)
    return "".join(pieces)


def save(path, results):
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in results.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")
