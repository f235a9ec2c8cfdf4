"""What the commands print names the true cause, and each input gets one row."""

import csv
import io
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import vlm_helpers
from operator_helpers import cli
from runs_helpers import TINY, info, photos, series, toy

import modelyard
from modelyard.anonymizer.detect import detectors
from modelyard.cli import output
from modelyard.cli.main import modelyard as group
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
    common, _, by_task = capsys.readouterr().out.partition("For vlm runs")
    assert "--device" in common and "  --prompt" not in common
    assert common.count("INPUT...") == 1  # in the usage line, and not among the options
    assert by_task.count("--prompt") == 2
    assert common.count("  --explain") == 1 and "For classify and multitask runs" in common
    assert by_task.index("--gallery") < by_task.index("Other options") < by_task.index("--debug")


@pytest.mark.parametrize("name", sorted(group.commands))
def test_help_lists_every_command_and_option_whole(name, capsys):
    cli("--help")
    (line,) = re.findall(rf"^  {name} .*", capsys.readouterr().out, re.MULTILINE)
    assert line.endswith(".") and not line.endswith("...")
    cli(name, "--help")
    shown = capsys.readouterr().out
    flags = {flag for each in group.commands[name].params for flag in each.opts if "--" in flag}
    assert flags == set(re.findall(r"^  (--[\w-]+)", shown, re.MULTILINE))
    assert shown.index("Options:") < shown.index("--debug") and "RANGE" not in shown
    assert not re.search(r"  (other|video|vlm|hf): ", shown)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict saved/faces.ckpt a.jpg", "The checkpoint saved/faces.ckpt does not exist"),
        ("predict faces a.jpg", "an export or a DeepPrivacy2 checkpoint"),
        ("chat owner/name", "hf://owner/name"),
        ("eval run/checkpoints/step-3", "run --checkpoint best|last|N"),
        ("predict a.jpg run", "a.jpg is an image"),
        ("anonymize a.jpg --to out --run nowhere", "nowhere does not exist"),
        ("anonymize a.jpg --to out segmenter=./sam", "segmenter: there is no such file"),
        ("anonymize a.jpg --to out faces.detector=a.onnx", "faces.detector: there is no such"),
        ("anonymize a.jpg --to out review.detector=a/b/c", "review.detector: there is no such"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(line, message, capsys, monkeypatch):
    monkeypatch.setattr(detectors, "open_detector", lambda *_: pytest.fail("A model was loaded."))
    Path("run").mkdir()
    Path("run/run.json").touch()
    Path("a.jpg").touch()
    assert cli(*line.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_repeated_option_keeps_its_last_value_and_says_so(caplog):
    assert cli("init", "--to", "a.yaml", "--to", "b.yaml") == 0
    assert [path.name for path in Path().glob("*.yaml")] == ["b.yaml"]
    assert "--to is given 2 times" in caplog.text
    cli("anonymize", "missing.jpg", "--to", "out", "--target", "bodies", "--target", "faces")
    assert "only the last is used. For bodies and faces, give --target both" in caplog.text


def test_pops_device_flag_still_runs_without_a_gpu(capsys):
    Path("pops.yaml").write_text(
        "{mode: union, dataset_path: a, val_dataset_path: b, output_dir: c}"
    )
    assert cli("check", "--config_path=pops.yaml", "--device=cuda:0", "--no-data", "--json") == 0
    assert json.loads(capsys.readouterr().out)["config"]["runtime"]["device"] == "auto"


@pytest.mark.parametrize("word", ["exit", "Quit", "/quit"])
def test_a_bare_exit_ends_a_chat(word, monkeypatch):
    conversation = mock.Mock()
    monkeypatch.setattr("modelyard.cli.chat._open", lambda *_: conversation)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"exit the maze\n{word}\nUnread\n"))
    assert cli("chat", "run") == 0
    assert [call.args[0] for call in conversation.ask.call_args_list] == ["exit the maze"]


def test_device_is_a_flag_of_each_command_that_runs_a_config(capsys):
    photos(Path("data"), 6)
    config = toy(train={"steps": 1}, runtime={"device": "cuda"})
    assert cli("train", config, "--device", "cpu", "--out", "run") == 0
    for line in (
        "train sequences.yaml",
        "check sequences.yaml",
        "eval run",
        "audit data task.model=test_resnet task.model.pretrained=false --to a",
        "sweep sequences.yaml seed=1,2 --out b",
    ):
        capsys.readouterr()
        assert cli(*line.split(), "--device", "cuda:99") == 2, line
        assert "cannot find the device" in capsys.readouterr().err, line
    Path("job.yaml").write_text("job: anonymize")
    assert cli("check", "job.yaml", "--device", "cpu", "--no-data", "--json") == 0
    assert json.loads(capsys.readouterr().out)["config"]["device"] == "cpu"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("lora.r", "rank"),
        ("task.lora.r", "rank"),
        ("lora_rank", "rank"),
        ("task.lora.target_modules", "targets"),
    ],
)
def test_a_key_in_pefts_spelling_gets_a_suggestion(written, meant):
    with pytest.raises(modelyard.InputError, match=rf"Did you mean task\.lora\.{meant}\?"):
        modelyard.load_config({"task": {"type": "vlm", "data": "a"}}, [f"{written}=4"])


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


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_an_operators_paths_are_short_on_a_terminal_alone(on_a_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: on_a_terminal)
    sheet = Path("composed/a.jpg")
    output.predictions([{"input": "a", "sheet": str(sheet.absolute())}], None, as_json=False)
    assert capsys.readouterr().out == f"a\t{sheet if on_a_terminal else sheet.absolute()}\n"
