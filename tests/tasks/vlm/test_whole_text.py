"""A conversation's ids are those that stock transformers gives its whole text.

The templates are short ones with the traits of the published ones.
"""

import functools
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import transformers as hf
import vlm_helpers
from PIL import Image
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from modelyard.tasks.vlm.config import VlmConfig, VlmModelConfig
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.records.record import Media, Message, Record, ToolCall
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.text.encoder import RecordEncoder

_FOLDER = tempfile.TemporaryDirectory()
_TEXT = "user assistant model USER: ASSISTANT: [INST] What colour is it? Blue And now? Red\n\n"
_MARKS = [
    "<s>",
    "</s>",
    "<pad>",
    "<|im_start|>",
    "<|im_end|>",
    "<|user|>",
    "<|assistant|>",
    "<|end|>",
]
_SAID = (
    "{% macro said(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'SLOT' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + said(m) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Only the last reply has a thought, which is empty if it brings none.
_THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role != 'assistant' or not loop.last %}{{ said(m).split('</think>\n\n')[-1] }}"
    "{% elif '</think>' in said(m) %}{{ said(m) }}"
    "{% else %}{{ '<think>\n\n</think>\n\n' + said(m) }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENED{% endif %}"
)
_INSTRUCTED = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST] {{ said(messages[0]) + '\n\n' if loop.last and messages[0].role == 'system' }}"
    "{{ said(m) }} [/INST]{% else %} {{ said(m) + eos_token }}{% endif %}{% endfor %}"
)
_PHI = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + said(m) }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
_UNENDED = (
    "{% for m in messages %}{{ m.role.upper() }}: {{ said(m) }} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_QWEN_SLOT = "<|vision_start|><|image_pad|><|vision_end|>"
FAMILIES = {
    "Llama and Qwen2": ("llama", _CHATML),
    "Mistral": ("llama", _INSTRUCTED),
    "Phi-3": ("llama", _PHI),
    "Qwen3": ("llama", _THINKING.replace("OPENED", "")),
    "Qwen3.5": ("qwen3_vl", _THINKING.replace("OPENED", "<think>\n"), _QWEN_SLOT),
    "Qwen2.5-VL": ("qwen2_5_vl", _CHATML, _QWEN_SLOT),
    "SmolVLM": ("idefics3", "{{ bos_token }}" + _CHATML, "<image>"),
    "Gemma 3": ("gemma3", "{{ bos_token }}" + _CHATML, "<start_of_image>"),
    "InternVL": ("internvl", _CHATML, "<IMG_CONTEXT>\n"),
    "LLaVA-NeXT": ("llava_next", _INSTRUCTED.removeprefix("{{ bos_token }}"), "<image>\n"),
    "LLaVA-1.5": ("llava", _UNENDED, "<image>\n"),
}


def _trained(vocabulary, special=(), **options):
    """SentencePiece puts its mark before the `first` stretch of a text, or as once, before `every`.

    All three have tokens that join a space to a word, and one for two line ends.
    """
    core = Tokenizer(models.BPE())
    alphabet = [*map(chr, range(33, 127)), "\n"]
    if vocabulary == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*_TEXT.split(" "), *(f" {word}" for word in _TEXT.split())], trainer)
    stored = json.loads(core.to_str())
    lines = "ĊĊ" if vocabulary == "bytes" else "\n\n"
    stored["model"]["vocab"].setdefault(lines, len(stored["model"]["vocab"]))
    stored["model"]["merges"].append(list(lines))
    core = Tokenizer.from_str(json.dumps(stored))
    if vocabulary == "every":
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        core.pre_tokenizer = None
    core.add_special_tokens([*_MARKS, *special])
    if vocabulary != "bytes":
        start = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **marks, **options)


@functools.cache
def base(kind, vocabulary):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vlm_helpers, "_tokenizer", functools.partial(_trained, vocabulary))
        parts = vlm_helpers.described(kind)
    folder = Path(_FOLDER.name, f"{kind} {vocabulary}")
    for part in parts:
        part.save_pretrained(folder)
    return PretrainedModel(VlmModelConfig(name=str(folder)))


def encoder(family, vocabulary="first", **task):
    kind, template, *slot = FAMILIES[family]
    source = _SAID.replace("SLOT", "".join(slot)) + template
    return RecordEncoder(VlmConfig(data="unused", **task), base(kind, vocabulary), source)


def record(*turns, **fields):
    return Record("here", tuple(map(Message, ["user", "assistant"] * len(turns), turns)), **fields)


def stock_ids(made, one, prompt=False):
    """Of the run's template, as an export carries it."""
    processor = made.media_processor.processor
    chat = [{"role": "system", "content": one.system}] if one.system else []
    chat += [{"role": each.role, "content": each.content} for each in one.messages]
    images = iter(one.images)
    for message in chat if processor is not made.tokenizer else ():
        message["content"] = [
            {"type": "image", "image": Image.open(next(images).path)}
            if part == "<image>"
            else {"type": "text", "text": part}
            for part in filter(None, re.split("(<image>)", message["content"]))
        ]
    options = {"chat_template": made.template.source, "add_generation_prompt": prompt}
    return processor.apply_chat_template([chat], tokenize=True, return_dict=True, **options)[
        "input_ids"
    ][0]


def learnt(made, one):
    (example,) = made.encode(one).examples
    tokens = made.tokenizer.convert_ids_to_tokens(example.ids[example.labelled].tolist())
    return "".join(tokens).translate(str.maketrans("▁ĠĊ", "  \n"))


def talk(made):
    turns = ["What colour is it?", "Blue", "And now?", "Red"]
    if not made.media_processor.slots:
        return record(*turns)
    image = Media(str(Path(vlm_helpers.picture("a.png", 56, 56)).absolute()))
    return record("<image>" + turns[0], *turns[1:], images=(image,))


@pytest.mark.parametrize(
    "vocabulary", ["every", *(pytest.param(n, marks=pytest.mark.slow) for n in ("first", "bytes"))]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_those_of_the_whole_text(family, vocabulary, here):
    made = encoder(family, vocabulary)
    for one in (talk(made), talk(made).turns(0, 2)):
        assert made.encode(one).examples[0].ids.tolist() == stock_ids(made, one)
        (asked,) = made.encode(one, prompt=True).examples
        assert asked.ids.tolist() == stock_ids(made, one.turns(0, -1), prompt=True)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("Mistral", " Blue</s> Red</s>"),
        ("Phi-3", "Blue<|end|>\nRed<|end|>\n</s>"),
        ("Qwen3", "Blue<|im_end|>\n<think>\n\n</think>\n\nRed<|im_end|>\n"),
        ("Qwen3.5", "Blue<|im_end|>\n\n\n</think>\n\nRed<|im_end|>\n"),
        ("LLaVA-1.5", " Blue</s> Red</s> "),
    ],
)
def test_what_is_learnt(family, expected, here):
    made = encoder(family)
    assert learnt(made, talk(made)) == expected


def test_llava_gets_its_start_and_end_and_an_export_keeps_them_once(here):
    made = encoder("LLaVA-1.5", "bytes"), encoder("LLaVA-1.5", max_length=24)
    text = made[0].tokenizer.decode(made[0].encode(record("A", "B", "C", "D")).examples[0].ids)
    assert text == "USER: A ASSISTANT: B</s> USER: C ASSISTANT: D</s> "
    (cut,) = made[1].encode(record("What " * 30, "Blue " * 30)).examples
    assert re.fullmatch(
        r"<s> USER:( What)+ +ASSISTANT:( Blue)+</s> ", made[1].tokenizer.decode(cut.ids)
    )
    assert made[1].stops() == {made[1].tokenizer.eos_token_id}
    call = Message("assistant", "", (ToolCall("f", {}),))
    assert learnt(made[0], Record("", (Message("user", "A"), call))).endswith("</tool_call></s> ")
    again = RecordEncoder(made[1].task, base("llava", "first"), made[1].template.source)
    assert again.template.source == made[1].template.source


def test_a_system_text_that_only_prompts_have_is_kept_and_never_learnt():
    made, one = encoder("Mistral"), record("What?", "Blue", "And now?", "Red", system="What")
    assert learnt(made, one) == " Blue</s> Red</s>"
    prompt = stock_ids(made, one.turns(0, -1), prompt=True)
    assert made.encode(one).examples[0].ids[: len(prompt)].tolist() == prompt


def test_each_side_of_a_pair_is_its_own_whole_text():
    made, sides = encoder("Llama and Qwen2", stage="dpo"), ("Blue", "\nRed")
    replies = [Message("assistant", text) for text in sides]
    pair = replace(record("What?"), chosen=replies[0], rejected=replies[1])
    found = [example.ids.tolist() for example in made.encode(pair).examples]
    assert found == [stock_ids(made, record("What?", text)) for text in sides]


@pytest.mark.parametrize(
    ("family", "written", "expected"),
    [
        ("Qwen3.5", "\n</think>\n\nBlue", "Blue"),
        ("Qwen3.5", "Hm\n</think>\n\nBlue", "<think>\nHm\n</think>\n\nBlue"),
        ("Qwen3", "<think>\n\n</think>\n\nBlue", "Blue"),
        ("Qwen3", "<b>Blue", "<b>Blue"),
    ],
)
def test_an_answer_continues_the_thought_that_its_prompt_opens(family, written, expected):
    made, texts = encoder(family, "bytes"), []
    (prompt,) = made.encode(record("What?"), prompt=True).examples
    answer = Generation(Decoding(99), made.tokenizer, made.stops(), prompt=prompt.ids.tolist())
    for token in made.tokenizer.encode(f"{written}<|im_end|>"):
        answer.add(token)
        texts.append(answer.text())
    assert texts[-1] == expected
    assert all(map(expected.startswith, texts))
