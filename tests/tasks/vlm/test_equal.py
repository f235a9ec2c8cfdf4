"""Every shortcut leaves the loss, the gradients and the answers as plain transformers has them."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from vlm_helpers import (
    HEARING,
    LLAVA_LIKE,
    batch_of,
    built,
    chat,
    losses,
    mixed,
    picture,
    stock,
    stock_inputs,
    stock_losses,
    stock_tokens,
    tiny,
)

from modelyard.tasks.vlm.records import media
from modelyard.tasks.vlm.runners import unfused
from modelyard.tasks.vlm.runners.attention import PackedLayout
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.runners.packed import PackedRunner

pytestmark = pytest.mark.usefixtures("here")

LORA = {"lora": {"rank": 2, "init": False}}
FULL = {"lora": None, "freeze": {"vision": False, "projector": False}}
PROJECTOR = {"lora": None, "freeze": {"projector": False, "language": True}}
PACKED = {"packing": "isolated", "max_length": 1234, "pad_to_multiple_of": 8, "loss_chunk_size": 7}
GENERAL = (*LLAVA_LIKE, *HEARING)


def twin(vlm, kind):
    model, processor = stock(tiny(kind))
    if adapter := vlm.vlm_model.adapter:
        peft.inject_adapter_in_model(peft.LoraConfig(**adapter), model)
        model.load_state_dict(vlm.model.state_dict())
    return model, processor


def assert_same_gradients(ours, theirs):
    trained = {name: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    expected = {name: p.grad for name, p in theirs.named_parameters() if name in trained}
    torch.testing.assert_close(trained, expected, atol=2e-4, rtol=1e-3)
    assert sum(grad.abs().sum() for grad in trained.values() if grad is not None) > 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *[(kind, LORA) for kind in ("llama", "mistral", "qwen2", "qwen3", "smolvlm", "qwen2_vl")],
        ("llama", FULL | {"model": {"attention": "eager"}}),
        ("qwen3_vl_moe", LORA),
        *[
            (kind, settings)
            for kind in ("idefics3", "qwen2_5_vl", "qwen3_vl")
            for settings in (LORA | PACKED, FULL, PROJECTOR)
        ],
        ("gemma2", LORA | PACKED),
        ("gemma3", LORA),
        ("gemma3", FULL),
        ("gemma3", PROJECTOR),
        ("gemma3", FULL | {"fast_path": False}),
        *[
            pytest.param(kind, settings, marks=[] if settings is quick else pytest.mark.slow)
            for kind, quick in {
                **{"llava": PROJECTOR, "llava_next": LORA, "internvl": FULL},
                **{"qwen2_audio": FULL, "qwen3_asr": PROJECTOR},
                **{"qwen2_5_omni": LORA, "qwen3_omni_moe": FULL},
            }.items()
            for settings in (LORA, FULL, PROJECTOR)
        ],
    ],
)
def test_loss_and_gradients(kind, settings):
    records = mixed(kind)
    settings = settings | {"model": {"name": tiny(kind), **settings.get("model", {})}}
    vlm = built(kind, records, **settings)
    assert isinstance(vlm.vlm_model.runner, PackedRunner) == (kind not in ("gemma2", *GENERAL))
    total, count = losses(vlm)["loss"]
    total.backward()
    model, processor = twin(vlm, kind)
    expected, counts = stock_losses(model, processor, records)
    sum(expected).backward()
    assert count == sum(counts)
    torch.testing.assert_close(total, sum(expected), atol=0, rtol=1e-5)
    assert_same_gradients(vlm.model, model)


@pytest.mark.parametrize("kind, settings", [("idefics3", LORA | PACKED), ("qwen3", LORA)])
def test_unfused_attention(kind, settings, monkeypatch):
    masks, attend = [], unfused.attend
    monkeypatch.setattr(unfused, "is_faster", lambda device, dtype: True)
    monkeypatch.setattr(unfused, "attend", lambda *xs: masks.append(len(xs) > 4) or attend(*xs))
    monkeypatch.setattr(PackedLayout, "_are_short", True)
    test_loss_and_gradients(kind, settings)
    assert set(masks) == ({True, False} if kind == "idefics3" else {True})


@pytest.mark.parametrize("kind", ["llama", "idefics3", "qwen2_5_vl", "qwen3_vl", *GENERAL])
@torch.no_grad()
def test_answers(kind):
    records = mixed(kind)
    vlm = built(kind, records, lora=None)
    vlm.model.eval()
    loaded, prompts = {}, []
    for record in vlm.corpora["train"].records:
        prompts += vlm.encoder.encode(record, prompt=True).examples
        vlm.media_loader.load(prompts[-1], record, loaded)
    model, processor = stock(tiny(kind))
    expected = [stock_tokens(model, processor, record) for record in records]
    stops = vlm.encoder.stops()
    answers = [Generation(Decoding(5), vlm.encoder.tokenizer, stops) for _ in records]
    vlm.vlm_model.runner.generate(prompts, loaded, answers)
    assert [each.tokens for each in answers] == [
        list(itertools.takewhile(lambda token: token not in stops, each)) for each in expected
    ]
    assert len(set(map(tuple, expected))) > 1


def test_the_loss_types_and_each_record_of_a_pack():
    records = mixed("qwen2_5_vl")
    sums, counts = stock_losses(*stock(tiny("qwen2_5_vl")), records)
    means = [total / count for total, count in zip(sums, counts, strict=True)]
    for kind, expected in {
        "per_sample": (sum(means), len(records)),
        "per_micro_batch": (sum(sums) / sum(counts), 1),
    }.items():
        vlm = built("qwen2_5_vl", records, loss=kind, **PACKED)
        torch.testing.assert_close(losses(vlm)["loss"], expected, check_dtype=False)
    batch = batch_of(vlm)
    (row,) = batch["rows"]
    chains = [[example] for example in row]
    by_token, _ = vlm.vlm_model.runner.token_losses(chains, batch["media"])
    alone = [part.sum() for part in by_token.split([each.labelled.sum() for each in row])]
    torch.testing.assert_close(sorted(alone), sorted(sums), atol=0, rtol=1e-5)


def test_joined_records_see_earlier_ones_from_positions_that_restart():
    records = mixed("llama")[::-1]
    total, _ = losses(built("llama", records, packing="joined"))["loss"]
    model, tokenizer = stock(tiny("llama"))
    each = [stock_inputs(tokenizer, record) for record in records]
    inputs = {name: torch.cat([one[name] for one in each], 1) for name in each[0]}
    positions = torch.cat([torch.arange(one["labels"].numel()) for one in each])[None]
    expected = model(**inputs, position_ids=positions).loss * (inputs["labels"] >= 0).sum()
    torch.testing.assert_close(total, expected, atol=0, rtol=1e-5)


def test_the_router_loss():
    records = mixed("qwen3_moe")
    ours = losses(built("qwen3_moe", records, router_loss=0.1, pad_to_multiple_of=64))
    model, tokenizer = stock(tiny("qwen3_moe"))
    texts = [tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in records]
    output = model(**tokenizer(texts, padding=True, return_tensors="pt"), output_router_logits=True)
    torch.testing.assert_close(ours["router_loss"], (output.aux_loss, 1.0))


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_the_reward_loss(kind):
    question = chat("<image>Which?", images=[picture("a.png")])
    replies = [{"role": "assistant", "content": text} for text in ("This one", "No")]
    vlm = built(kind, [question | {"chosen": replies[0], "rejected": replies[1]}], stage="rm")
    model, processor = stock(tiny(kind))
    rewards = []
    for reply in replies:
        inputs = stock_inputs(processor, question | {"messages": [*question["messages"], reply]})
        state = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]
        rewards.append(vlm.model.reward_head(state)[0])
    expected = -functional.logsigmoid(rewards[0] - rewards[1])
    torch.testing.assert_close(losses(vlm)["loss"], (expected, 1))


def test_a_frozen_tower_sees_each_image_once_and_a_hit_decodes_nothing(monkeypatch):
    records, calls = mixed("idefics3"), []
    vlm = built("idefics3", records)
    vlm.model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    first = losses(vlm)["loss"]
    with monkeypatch.context() as patch:
        patch.setattr(media, "load_image", None)
        assert losses(vlm)["loss"] == first
    assert len(calls) == 2

    with torch.no_grad():
        vlm.model.model.connector.modality_projection.proj.weight.mul_(2)
    vlm.vlm_model.runner.weights_changed()
    assert losses(vlm)["loss"] != first


@pytest.mark.parametrize(("fast", "passes", "logits"), [(True, 2, False), (False, 6, True)])
def test_the_general_path_caches_its_tower_and_makes_no_logits(fast, passes, logits):
    vlm, calls, shapes = built("llava", mixed("llava"), fast_path=fast), [], set()
    vlm.model.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    vlm.model.lm_head.register_forward_hook(lambda _, x, y: shapes.add(y.shape[2:]))
    assert losses(vlm)["loss"] == losses(vlm)["loss"]
    assert len(calls) == passes
    assert shapes == {(vlm.model.lm_head.out_features,) if logits else ()}


def test_no_padding_no_repeated_beginning_and_no_whole_logits_are_computed():
    vlm = built("idefics3", mixed("idefics3"), loss_chunk_size=8)
    vocabulary, rows, logits = vlm.model.lm_head.out_features, [], []
    vlm.model.get_decoder().norm.register_forward_hook(lambda _, x, y: rows.append(y.shape[:2]))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.mm.default and result.shape[1] == vocabulary:
                logits.append(len(result))
            return result

    with Watch():
        total, count = losses(vlm)["loss"]
        total.backward()
    beginnings = {
        (example.ids[:end].tobytes(), *(s.identity for s in example.spans if s.start + 14 < end))
        for (example,) in batch_of(vlm)["rows"]
        for end in range(1, len(example) + 1)
    }
    assert rows == [(1, len(beginnings))]
    assert len(beginnings) < 0.8 * batch_of(vlm)["token_count"]
    assert (max(logits), sum(logits)) == (8, count)


def test_bf16_stays_near_fp32():
    vlm = built("idefics3", mixed("idefics3"), **LORA)
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            total, _ = losses(vlm)["loss"]
        trained = [p for p in vlm.model.parameters() if p.requires_grad]
        gradients.append(
            torch.cat([each.flatten() for each in torch.autograd.grad(total, trained)])
        )
    assert functional.cosine_similarity(*gradients, dim=0) > 0.99


def test_flash_attention_gets_the_rows_edges(monkeypatch):
    """Against a stand-in with the documented meaning of the arguments."""

    def varlen(q, k, v, q_edges, k_edges, q_most, k_most, dropout_p, softmax_scale, causal):
        assert q_edges.dtype == torch.int32
        assert q_most == k_most == k_edges.diff().max()
        owner = torch.bucketize(torch.arange(len(q)), q_edges, right=True)
        mask = (owner[:, None] == owner).tril(0 if causal else len(q))
        heads = (each.transpose(0, 1) for each in (q, k, v))
        options = {"scale": softmax_scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(*heads, mask, **options).transpose(0, 1)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
    keys = [np.array(each) for each in ([1, 2, 3], [4], [1, 2, 5, 6])]
    states = [torch.randn(1, heads, 8, 4) for heads in (4, 2, 2)]
    flash, sdpa = (
        PackedLayout(keys, torch.device("cpu"), kernel, multiple=4).attend(
            None, *states, {"dropout_p": 0, "scale": 0.3}
        )
        for kernel in ("flash_attention_2", "sdpa")
    )
    torch.testing.assert_close(flash, sdpa)
