"""What the commands print names the true cause, and each input gets one row."""

import csv
from pathlib import Path

import pytest
import vlm_helpers
from operator_helpers import cli
from runs_helpers import TINY, info, photos, series, toy

import modelyard
from modelyard.runs.predictions import flat_row

pytestmark = pytest.mark.usefixtures("here")
MINDSPEED = Path(__file__).parents[1] / "dialects/samples/mindspeed/experts.yaml"


def test_predict_writes_the_file_that_is_named_with_a_row_for_each_input(capsys, caplog):
    modelyard.train(photos(Path("data"), 15), "run", [*TINY, "task.tune=head"])
    assert "top5" not in caplog.text and "top5" in info("run")["results"]["val"]
    assert info("run")["speed"]["seconds"]["feature pass"] > 0
    Path("data/red/002.jpg").rename("a\tb.jpg")
    assert cli("predict", "run", "missing.jpg", "a\tb.jpg", "--to", "out/x.csv") == 2
    printed = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[:2] for row in printed] == [["missing.jpg", "(unreadable)"], [r"a\tb.jpg", "red"]]
    assert [*Path("out").iterdir()] == [Path("out/x.csv")]
    missing, found = csv.DictReader(Path("out/x.csv").read_text("utf-8-sig").splitlines())
    assert list(found) == ["input", "label", "probability", "error"]
    assert (found["input"], found["error"], missing["label"]) == ("a\tb.jpg", "", "")
    assert "No such file" in missing["error"]


def test_a_regressions_columns_have_the_names_of_its_targets():
    result = {"area": {"values": {"area": 1.0}}, "box": {"values": {"left": 2.0}}}
    assert flat_row(result) == {"area": 1, "box.left": 2}
    assert list(flat_row({"input": "a", "values": {"input": 1.0}})) == ["input", "values.input"]


def test_the_help_of_predict_lists_each_tasks_options_apart(capsys):
    cli("predict", "--help")
    common, _, by_task = capsys.readouterr().out.partition("Only for vlm runs")
    assert "--device" in common and "--prompt" not in common
    assert common.count("INPUT...") == 1  # in the usage line, and not among the options
    assert by_task.count("--prompt") == 2


def test_suggestions_stay_in_the_section_that_was_meant():
    with pytest.raises(modelyard.InputError, match="The keys here are: limit, metrics"):
        modelyard.load_config({"task": {"type": "vlm", "data": "a"}}, ["task.answers.patiences=x"])
    with pytest.raises(modelyard.InputError, match=r"training.lrr: .* mean training\.lr\?"):
        modelyard.load_config(MINDSPEED, ["training.lrr=1"])


def test_a_bare_vlm_config_warns_of_few_steps_and_of_no_validation(caplog):
    settings = vlm_helpers.config("llama", vlm_helpers.mixed("llama"), train={"batch_size": 32})
    modelyard.train(settings, "run")
    assert "only 1 step of 32 samples" in caplog.text and "no validation data" in caplog.text


def test_quick_evaluations_are_all_logged_and_a_few_printed(caplog):
    modelyard.train(toy(train={"steps": 40}, evaluation={"every": 1}), "run")
    assert len(series("run", "val/loss")) == 40
    assert 10 <= caplog.text.count("/40, val") <= 13
