"""The metrics of generated answers, against jiwer and Google's ROUGE."""

import random

import jiwer
import pytest
from rouge_score.rouge_scorer import RougeScorer

from modelyard.runs.objective import Objective
from modelyard.tasks.vlm.answers import Answers


def values(metric, *pairs):
    """Each pair is scored apart, as on several ranks."""
    total, *others = (Answers([(n, a, [t])], [metric]) for n, (a, t) in enumerate(pairs))
    for other in others:
        total.merge(other)
    return total.values()


def test_error_rates_and_rouge_equal_the_libraries():
    draw = random.Random(0)
    words = ["the", "The", "cat,", "sat", "on", "a", "mat.", "2019", "it's"]
    answers, truths = (
        [" ".join(draw.choices(words, k=draw.randint(least, 9))) for _ in range(50)]
        for least in (0, 1)
    )
    pairs = list(zip(answers, truths, strict=True))
    assert values("wer", *pairs)["wer"] == pytest.approx(jiwer.wer(truths, answers))
    assert values("cer", *pairs)["cer"] == pytest.approx(jiwer.cer(truths, answers))
    rouge = [RougeScorer(["rougeL"]).score(t, a)["rougeL"].fmeasure for a, t in pairs]
    assert values("rouge_l", *pairs)["rouge_l"] == pytest.approx(sum(rouge) / 50)


@pytest.mark.parametrize(
    "metric, answer, truth, expected",
    [
        ("anls", "Coca Cola", "coca-cola", 8 / 9),
        ("anls", "abcd", "abxy", 0),
        ("rouge_l", "Привет, мир", "привет", 2 / 3),
        ("rouge_l", "一只猫", "一只狗", 2 / 3),
        ("cer", "<think>Hm</think> cafe\u0301", "café", 0),
        ("valid_json", '```json\n{"a": 1}\n```', "", 1),
        ("valid_json", '{"a": 1', "", 0),
        ("valid_json", "7", "", 0),
        ("valid_json", '{"a": NaN}', "", 0),
        ("json_fields", '{"b": [2, 3], "a": 1.0}', '{"a": 1, "b": [2, 4], "c": {}}', 4 / 7),
        ("json_fields", '{"a": true, "b": "1"}', '{"a": 1, "b": 1}', 0),
        ("json_fields", "[" * 100_000, '{"a": 1}', 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_single_answers(metric, answer, truth, expected):
    assert values(metric, (answer, truth))[metric] == pytest.approx(expected)


def test_the_best_of_several_right_answers_counts():
    found = Answers([(0, "colour", ["red", "color"])], ["cer", "anls"]).values()
    assert found == pytest.approx({"cer": 1 / 5, "anls": 5 / 6})


def test_an_accuracy_has_wilsons_interval():
    found = values("exact_match", *[("a", "a")] * 81, *[("a", "b")] * 182)
    assert (found["exact_match_low"], found["exact_match_high"]) == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )  # Newcombe (1998), 81 of 263


def test_a_lower_error_rate_is_better():
    scores = {"answers": {"wer": 0.1, "anls": 0.5}}
    assert [Objective.among(scores, name, "auto").sign for name in ("wer", "anls")] == [-1, 1]
