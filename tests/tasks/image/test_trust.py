"""The audit, calibration, unknown images, heat maps, `eval` on new data, and quantised exports."""

import json
import re
import shutil
from pathlib import Path

import every_task
import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from runs_helpers import COLOURS, FP32, assert_identical, crashing, info, pretrained, weights

import modelyard
from modelyard.cli.main import _run as cli
from modelyard.errors import InputError, ModelyardError
from modelyard.runs.table import read_csv
from modelyard.runs.weights import read_card
from modelyard.tasks.image import quantized
from modelyard.tasks.image.trust import copies
from modelyard.vision import quantize
from modelyard.vision.onnx import noise, open_onnx

pytestmark = pytest.mark.usefixtures("here")


def scene(rng, colour, size=(96, 80)):
    """Smooth patches around a colour, which survive resizing as a photo's content does."""
    pixels = colour + rng.normal(0, 22, (10, 12, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size, Image.BICUBIC)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Data with a wrong label, a cropped copy in val, an outlier and a damaged file."""
    home, rng = tmp_path_factory.mktemp("trust"), np.random.default_rng(0)
    for split, count in {"train": 25, "val": 20}.items():
        for name, colour in COLOURS.items():
            (folder := home / "data" / split / name).mkdir(parents=True)
            for number in range(count):
                scene(rng, colour).save(folder / f"{split}{number}.jpg", quality=95)
    train = home / "data/train"
    (train / "red/train0.jpg").rename(train / "blue/=wrong.jpg")
    copy = Image.open(train / "green/train1.jpg").crop((4, 2, 92, 76)).resize((70, 60))
    copy.save(home / "data/val/green/copy.jpg", quality=70)
    stripes = np.indices((80, 96))[0] // 8 % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save(train / "red/stripes.png")
    Image.fromarray(stripes.T.astype(np.uint8)).save(home / "foreign.png")
    (home / "data/val/red/broken.jpg").write_bytes(b"no image")
    pretrained(home / "model")
    return home


def keys(home, *more):
    return [f"task.model={home / 'model'}", FP32, *more]


@pytest.fixture(scope="module")
def run(home):
    modelyard.train(home / "data", home / "run", keys(home))
    return home / "run"


def findings(folder, name="audit.csv"):
    return [tuple(row.values())[:-1] for row in read_csv(Path(folder, name))]


def test_the_audit_finds_what_was_planted_and_exclude_takes_its_file(home, run, caplog):
    before = {path: path.stat().st_mtime_ns for path in (home / "data").rglob("*")}
    assert cli(["audit", str(home / "data"), *keys(home), "--to", "audit"]) == 0
    assert {path: path.stat().st_mtime_ns for path in (home / "data").rglob("*")} == before
    found = findings("audit")
    assert found[0] == ("label", "train", "blue/=wrong.jpg", "blue", "red", "")
    assert [row for row in found if row[0] == "duplicate"] == [
        ("duplicate", "train", "green/train1.jpg", "green", "", "val/green/copy.jpg")
    ]
    assert next(row[2] for row in found if row[0] == "outlier") == "red/stripes.png"
    assert found == findings(run)
    for page in (Path("audit/report.html"), run / "report.html"):
        assert "a copy of val/green/copy.jpg" in page.read_text()
    with pytest.raises(InputError, match="not an empty folder"):  # It may have been edited.
        modelyard.audit(home / "data", "audit")

    modelyard.train(home / "data", "clean", keys(home, "task.data.exclude=audit/audit.csv"))
    kept = {(row["split"], row["name"]) for row in read_csv(Path("clean/data.csv"))}
    assert ("val", "green/copy.jpg") in kept and not kept & {row[1:3] for row in found}
    assert "audit: 0 suspect labels, 0 near-duplicates" in caplog.text
    assert "Most images look like copies" not in caplog.text


def test_the_audit_doubts_itself_if_most_images_match(home, monkeypatch, caplog):
    monkeypatch.setattr(copies, "ALIKE", -1)
    photos = [(path, path.parent.name) for path in sorted(home.glob("data/val/*/val[0-3].jpg"))]
    modelyard.audit(photos, "audit", keys(home, "task.data.val_fraction=0"))
    assert "Most images look like copies" in caplog.text


def test_of_two_copies_the_one_with_the_likelier_label_stays(home):
    photos = [(path, path.parent.name) for path in sorted(home.glob("data/train/*/t*.jpg"))]
    pairs = [(photos[-1][0].read_bytes(), "blue"), *((p.read_bytes(), name) for p, name in photos)]
    modelyard.audit(pairs, "audit", keys(home, "task.data.val_fraction=0"))
    assert [row[3] for row in findings("audit") if row[0] == "duplicate"] == ["blue"]


def test_a_head_is_no_surer_than_noisy_labels_allow(home):
    photos, rng = sorted(home.glob("data/*/*/[tv]*.jpg")), np.random.default_rng(0)
    names = [rng.choice(list(COLOURS)) if rng.random() < 0.5 else p.parent.name for p in photos]
    modelyard.train(
        list(zip(map(Image.open, photos), map(str, names), strict=True)), "run", keys(home)
    )
    sureness = [max(each["scores"].values()) for each in modelyard.load("run").predict(photos)]
    assert np.mean(sureness) == pytest.approx(2 / 3, abs=0.12)


def test_eval_splits_a_whole_data_set_as_training_would(home, run):
    rows = [f"{path},{path.parent.name}" for path in home.glob("data/*/*/[tv]*.jpg")]
    Path("all.csv").write_text("\n".join(["image,label", *rows]))
    assert modelyard.evaluate(run, data="all.csv")["val"]["count"] == 60
    shutil.copytree(home / "data", "other")
    Path("other/val").rename("other/test")
    assert modelyard.evaluate(run, data="other")["val"]["count"] == 61


def test_a_run_that_resumes_after_its_audit_still_reports_it(home, run):
    shutil.copytree(run, "run")
    for name in ("model.safetensors", "report.html", "panels.json"):
        Path("run", name).unlink()
    Path("run/run.json").write_text(json.dumps(info("run") | {"status": "running"}))
    modelyard.train(home / "data", "run", keys(home))
    assert_identical("run", run)
    assert Path("run/panels.json").read_text() == (run / "panels.json").read_text()


def test_copies_match_in_either_order_and_other_images_do_not():
    rng = np.random.default_rng(1)
    photos = [scene(rng, (128, 128, 128), (200, 150)) for _ in range(30)]
    boxes = rng.uniform(0, 0.08, (30, 4)) * [200, 150, -200, -150] + [0, 0, 200, 150]
    crops = [each.resize((90, 70), box=tuple(box)) for each, box in zip(photos, boxes, strict=True)]
    whole, cut = (
        torch.stack([copies.thumbnail(np.array(x)) for x in xs]) for xs in (photos, crops)
    )
    assert copies.likeness(whole, cut).equal(copies.likeness(cut, whole))
    assert copies.likeness(whole, cut).min() > copies.ALIKE
    assert copies.likeness(whole, cut.roll(1, 0)).max() < copies.ALIKE
    assert copies.likeness(whole * 0 + 9, cut * 0 + 9).max() == 0


def test_unknown_flags_a_foreign_image_and_the_asked_share_of_ordinary_ones(
    home, run, capsys, caplog
):
    (foreign,) = modelyard.load(run).predict(home / "foreign.png")
    assert foreign["unknown"] is True and foreign["label"] in COLOURS
    assert cli(["predict", str(run), str(home / "foreign.png")]) == 0
    assert len(capsys.readouterr().out.split("\t")) == 3  # as in release 0.2.0
    assert re.search("unlike the training data.*\n.*foreign.png", caplog.text)
    for rate, flagged in ((None, 2), (0.5, 30)):  # of 61, less the one that sets the threshold
        results = list(modelyard.load(run, unknown_rate=rate).stream([home / "data/val"]))
        assert flagged - 2 <= sum(each.get("unknown", 0) for each in results) <= flagged
    with pytest.raises(InputError, match="needs a model that can tell unknown"):
        modelyard.load(run, checkpoint="last", unknown_rate=0.1)


def test_heat_maps_are_drawn_by_predict_and_beside_the_mistakes(home, run):
    photo = str(home / "data/val/red/val1.jpg")
    assert cli(["predict", str(run), photo, photo, "--explain", "--to", "out"]) == 0
    drawn = [row["heat_map"] for row in read_csv(Path("out/predictions.csv"))]
    assert drawn == ["out/heat_maps/val1.png", "out/heat_maps/val1-2.png"]
    assert Image.open(drawn[0]).size == (32, 32)
    assert cli(["predict", str(run), photo, "--explain"]) == 2
    model = modelyard.load(run, explain=True)
    with torch.inference_mode():
        assert np.max(model.predict(photo)[0]["heat_map"]) == 1
    modelyard.evaluate(run, data=home / "data/train", to="scored")
    assert re.search(
        'mistakes.*?class="gallery large pairs"', Path("scored/report.html").read_text()
    )


@pytest.mark.parametrize("more", [[], ["train.ema=0.5", "evaluation.final=last"]])
def test_a_fine_tuned_head_is_calibrated_and_its_scores_are_of_those_weights(home, more):
    steps = keys(home, "train.steps=2", "checkpoint.every=1", "task.audit=true", *more)
    scores = modelyard.train(home / "data", "run", steps)["val"]
    temperature = read_card(Path("run"))["temperatures"]["head"]
    assert modelyard.evaluate("run")["val"] == pytest.approx(scores, rel=1e-4)
    step = info("run")["final_step"]
    raw = modelyard.load("run", checkpoint=step).module.head.weight
    torch.testing.assert_close(weights("run")["head.weight"], raw / temperature)
    assert scores["loss"] < modelyard.evaluate("run", checkpoint=step)["val"]["loss"]
    assert findings("run")[0][2] == "blue/=wrong.jpg"
    if more:
        with crashing(2):
            modelyard.train(home / "data", "again", steps)
        modelyard.train(home / "data", "again", steps)
        assert_identical("again", "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy=8", "task.audit=true"], "task.audit names training images"),
        (["privacy=8", "task.unknown=0.1"], "task.unknown stores the features"),
        (["privacy=8", "task.calibrate=true"], "without noise"),
        (["task.calibrate=false"], "always calibrated"),
        (["task.model.pretrained=false", "task.audit=true"], "needs a pretrained backbone"),
    ],
)
def test_what_cannot_be_done_is_refused(home, overrides, message):
    with pytest.raises(InputError, match=message):
        modelyard.train(home / "data", "run", keys(home, *overrides))


def test_a_private_run_says_what_it_skips_and_stores_nothing_of_its_images(home, caplog):
    modelyard.train(home / "data", "run", keys(home, "privacy=8", "train.steps=1"))
    assert "there is no audit" in caplog.text and not Path("run/audit.csv").exists()
    assert not {"unknown", "audit", "temperatures"} & read_card(Path("run")).keys()
    modelyard.evaluate("run", to="scored")
    assert not Path("scored/predictions.csv").exists()
    with pytest.raises(InputError, match="names training images"):
        modelyard.audit(home / "data", "audit", ["privacy=8"])


@pytest.fixture
def table(home):
    names = ["red/val1.jpg", "red/broken.jpg", "blue/val2.jpg", "red/gone.jpg"]
    rows = [f"00{n};{home / 'data/val' / name};red;=1+{n}" for n, name in enumerate(names)]
    Path("new.csv").write_text("\r\n".join(["id;file;label;error", *rows]), "utf-8-sig")
    return "new.csv"


@pytest.mark.parametrize("format", [None, "safetensors", "hf"])
def test_eval_scores_anything_on_new_data_with_a_row_for_each_sample(run, table, format, capsys):
    if format:
        modelyard.export(run, "export", format)
        with pytest.raises(InputError, match="has no data"):
            modelyard.evaluate("export")
    assert cli(["eval", "export" if format else str(run), table, "--to", "out", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["val"]["count"], scores["val"]["accuracy"]) == (2, 0.5)
    assert json.loads(Path("out/scores.json").read_text()) == {"format": 1, "scores": scores}
    rows = {row["id"]: row for row in read_csv(Path("out/predictions.csv"))}
    assert [rows[f"00{n}"]["correct"] for n in range(4)] == ["True", "", "False", ""]
    assert (rows["002"]["label"], rows["002"]["true_label"]) == ("blue", "red")
    assert "broken.jpg: not a JPEG" in rows["001"]["error"] and "gone" in rows["003"]["error"]
    assert rows["003"]["input_error"] == "=1+3"


def test_predictions_carry_the_columns_of_a_table_or_of_records(home, run, table):
    results = list(modelyard.load(run).stream([table]))
    assert [each["id"] for each in results] == ["000", "001", "002", "003"]
    assert [each.get("label") for each in results] == ["red", None, "blue", None]
    assert ["error" in each for each in results] == [False, True, False, True]
    photo = home / "data/val/blue/val2.jpg"
    odd = {"meta": {"scores": [1, 2]}, "north": 51.12345678}
    Path("rows.jsonl").write_text(
        json.dumps({"image": str(photo), "scores": [1], "site": 7, **odd})
    )
    (result,) = modelyard.load(run).predict("rows.jsonl")
    assert (result["label"], result["input_scores"], result["site"]) == ("blue", [1], 7)
    assert cli(["predict", str(run), "rows.jsonl", "--to", "rows.csv"]) == 0
    (row,) = read_csv(Path("rows.csv"))
    assert {key: json.loads(row[key]) for key in odd} == odd
    for text in (f"{photo}\n", f"path\n{photo}\n"):
        Path("paths.csv").write_text(text)
        assert [each["label"] for each in modelyard.load(run).predict("paths.csv")] == ["blue"]


def test_an_int8_export_is_scored_as_written_and_its_snippet_runs(home, run, capsys):
    modelyard.export(run, "small", "onnx", quantize="int8")
    model, card = onnx.load("small/model.onnx"), ModelCard.load("small/README.md")
    assert [each.name for each in model.graph.output] == ["logits"]
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    assert sorted(path.name for path in Path("small").iterdir()) == [
        *("README.md", "card.json", "model.onnx")
    ]
    scores = modelyard.evaluate("small", data=home / "data/val")["val"]
    stated = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert stated["loss"] == pytest.approx(scores["loss"], rel=1e-4)
    assert stated["loss"] != pytest.approx(info(run)["results"]["val"]["loss"], rel=1e-4)
    assert re.search(r"Size \| [\d.]+ MB.*Latency \| [\d.]+ ms", card.text, re.S)
    assert "1 near-duplicate," in card.text and "95% interval" in card.text

    shutil.copy(home / "data/val/green/val3.jpg", "photo.jpg")
    snippet = card.text.split("```python")[1].split("```")[0]
    assert not re.search("torch|modelyard", snippet)
    exec(snippet, {})
    label, probability = capsys.readouterr().out.split()
    ours, foreign = modelyard.load("small").predict("photo.jpg", home / "foreign.png")
    assert (label, float(probability)) == (
        "green",
        pytest.approx(ours["scores"]["green"], abs=0.01),
    )
    assert foreign["unknown"]
    results = modelyard.load("small").stream([home / "data/val"])
    assert 1 <= sum(each.get("unknown", 0) for each in results) <= 2
    with pytest.raises(InputError, match="Load its run"):
        modelyard.load("small", explain=True)


def test_a_transformer_is_quantised_dynamically_and_no_image_sways_another(home):
    vit = ["task.model={name: test_vit, pretrained: false}", "task.image_size=32", "task.tune=head"]
    modelyard.train(home / "data", "run", [*vit, "task.head=kernel", FP32])
    modelyard.export("run", "export", "onnx")
    card, source = read_card(Path("export")), Path("export/model.onnx")
    images = noise(card, 4)
    exact = open_onnx(card, source)(images)
    for kind, share, tolerance in (("fp16", 0.7, 0.02), ("int8", 0.5, 0.5)):
        quantize.quantize(card, source, target := Path(f"{kind}.onnx"), kind, None)
        assert target.stat().st_size < share * source.stat().st_size
        found = open_onnx(card, target)(images)
        torch.testing.assert_close(found, exact, atol=tolerance, rtol=tolerance)
    rounded = [
        node.name for node in onnx.load(target).graph.node if node.op_type == "MatMulInteger"
    ]
    # A kernel head's weights nearly cancel each other, and would not survive rounding.
    assert rounded and not [name for name in rounded if name.startswith("head/")]
    assert open_onnx(card, target)(images[2:3])[0].equal(found[0][2:3])


def test_a_large_drop_is_refused():
    def results(**values):
        return {"val": {"values": {"count": 9, **values}}}

    for before, after in (({"accuracy": 0.9}, {"accuracy": 0.84}), ({"loss": 2}, {"loss": 2.12})):
        with pytest.raises(ModelyardError, match=r"--max-drop above 0\.060"):
            quantized.require_small_drop(results(**before), results(**after), "int8", 0.05)
        assert "In fp32" in quantized.require_small_drop(results(**after), results(**before), "", 0)


def test_a_multitask_model_has_all_this_for_its_classifier(home):
    rows = (f"{path},{len(path.parent.name)}" for path in sorted(home.glob("data/train/*/t*.jpg")))
    Path("sizes.csv").write_text("\n".join(["image,letters", *rows]))
    routines = {
        "colour": {"type": "classify", "data": str(home / "data")},
        "distance": {"type": "regress", "data": "sizes.csv"},
    }
    task = {"type": "multitask", "model": str(home / "model"), "routines": routines, "head": "best"}
    scores = modelyard.train({"task": task}, "run", [FP32])
    assert findings("run", "audit.colour.csv")[0][2] == "blue/=wrong.jpg"
    (result,) = modelyard.load("run", explain=True).predict(home / "foreign.png")
    assert result["colour"]["unknown"] and result["colour"]["heat_map"]
    assert result["distance"].keys() == {"values"}

    modelyard.export("run", "export", "onnx")
    with pytest.raises(InputError, match="--routine: colour, distance"):
        modelyard.evaluate("export", data="sizes.csv")
    again = modelyard.evaluate("export", data=home / "data/val", routine="colour")
    assert again == {"colour": pytest.approx(scores["colour"], rel=1e-2, abs=1e-4)}
    exported = modelyard.evaluate("export", data="sizes.csv", routine="distance", to="out")
    own = modelyard.evaluate("run", data="sizes.csv", routine="distance")
    assert exported == {"distance": pytest.approx(own["distance"], rel=1e-2, abs=1e-4)}
    row = next(read_csv(Path("out/predictions.csv")))
    assert float(row["values.letters"]) == pytest.approx(float(row["letters"]), abs=0.5)


def test_a_segmenters_export_is_scored_on_new_masks():
    config = every_task.config(every_task.multitask)
    scores = modelyard.train(config, "run", [FP32])
    modelyard.export("run", "export")
    found = modelyard.evaluate("export", data="data", routine="square", to="out")
    assert found == {"square": pytest.approx(scores["square"], rel=1e-4)}
    assert len(list(read_csv(Path("out/predictions.csv")))) == scores["square"]["count"]
