"""Sampling, stop texts and unfinished text, on both runners."""

import pytest
import torch
import transformers as hf
import vlm_helpers as helpers

from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.text.tokens import Example


@pytest.fixture(scope="module")
def tokenizer():
    return helpers._tokenizer()


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1), (1.5, 0.8), (1e-300, 0.5)])
def test_tokens_are_drawn_from_the_distribution_of_transformers(temperature, top_p):
    logits = torch.tensor([0.3, 2, -1, 1.5, 0.9, -3])
    warped = hf.TopPLogitsWarper(top_p)(None, logits[None].double() / temperature)[0].softmax(0)
    answer = Generation(Decoding(1, temperature, top_p), None, ())
    counts = torch.stack([answer.choose(logits) for _ in range(2000)]).bincount(minlength=6)
    assert (counts / 2000).tolist() == pytest.approx(warped.tolist(), abs=0.04)
    assert not counts[warped == 0].any()


@pytest.mark.parametrize(
    ("written", "stop", "expected", "reason"),
    [
        (" né €5 \n<|im_end|>more", (), "né €5", "stop"),
        ("a EN b END c", ("c", "END"), "a EN b", "stop"),
        ("ab€€b", ("€b",), "ab€", "stop"),
        ("0123456789012EN", ("END",), "0123456789012EN", "length"),
    ],
)
def test_unfinished_text_is_never_taken_back(tokenizer, written, stop, expected, reason):
    texts = []

    def listen(answer):
        texts.append(answer.text())
        return True

    answer = Generation(Decoding(15, stop=stop), tokenizer, {tokenizer.eos_token_id}, listen)
    for token in tokenizer.encode(written):
        answer.add(token)
    assert (texts[-1], answer.finish_reason) == (expected, reason)
    assert all(map(expected.startswith, texts)) and len(set(texts)) > 2


def test_both_runners_sample_and_cancel_alike(here):
    found = []
    for fast in (True, False):
        vlm = helpers.built("llama", helpers.mixed("llama"), fast_path=fast, lora=None).vlm_model
        prompts = [Example(vlm.encoder._safe.encode(text).ids, None) for text in ("a", "bc")]
        listeners = [None, lambda answer: len(answer.tokens) < 3]
        answers = [
            Generation(Decoding(6, 1, seed=1), vlm.base.tokenizer, vlm.encoder.stops(), each)
            for each in listeners
        ]
        with torch.no_grad():
            vlm.runner.generate(prompts, {}, answers)
        found.append([(each.tokens, each.finish_reason) for each in answers])
    assert found[0] == found[1]
    assert [(len(tokens), reason) for tokens, reason in found[0]] == [
        (6, "length"),
        (3, "cancelled"),
    ]
