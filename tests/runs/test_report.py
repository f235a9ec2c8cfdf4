import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_helpers import SPEED, stored_run

from modelyard.errors import InputError
from modelyard.runs.report.build import write_report
from modelyard.runs.report.page import RunView, render


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("img", "input", "meta"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def run(name="run", **fields):
    empty = {"facts": {}, "results": {}, "metrics": [], "panels": [], "config": {}}
    return RunView(name=name, status="finished", **empty | fields)


def parsed(markup):
    parser = Parser()
    parser.feed(markup.encode().decode().strip())
    return parser.tree.close()


def page(*runs):
    return parsed(render(runs))


def written(to, *folders):
    write_report(folders, to)
    return parsed(to.read_text())


def text(element):
    return "".join(element.itertext())


def texts(element, path):
    return [text(found) for found in element.findall(path)]


def card(root, title):
    (found,) = (c for c in root.iter("article") if text(c.find("h3")) == title)
    return found


def rows(element):
    return [[text(cell) for cell in row] for row in element.iter("tr")]


def points(shape):
    return [tuple(map(float, pair.split(","))) for pair in shape.get("points").split()]


def losses(values):
    return [{"step": step, "train/loss": value} for step, value in enumerate(values, 1)]


def loss_chart(values):
    return card(page(run(metrics=losses(values))), "loss")


def curve(series, title="curve", x="penalty"):
    return {"type": "curve", "title": title, "x": x, "series": series}


def matrix(labels, cells):
    axes = {"rows": "true class", "columns": "predicted class"}
    return {"type": "matrix", "title": "matrix", **axes, "labels": labels, "cells": cells}


def test_shows_facts_plain_results_events_and_unrounded_config():
    root = page(
        run(
            "flowers",
            facts={"task": "classify"},
            results={"val": {"count": 2500, "accuracy": 0.9, "per_class": {"rose": 1.0}}},
            metrics=[{"step": 31, "event": "resumed"}],
            config={"optimizer.lr": 0.00123456, "train.steps": None},
        )
    )
    assert texts(root, ".//h1") == ["flowers"]
    assert texts(root, "body/dl/div/*") == ["task", "classify"]
    assert texts(card(root, "val 2,500 samples"), "dl/div/*") == ["accuracy", "0.9000"]
    assert rows(card(root, "Events"))[1:] == [["31", "resumed"]]
    assert rows(root.find(".//details"))[1:] == [
        ["optimizer.lr", "0.00123456"],
        ["train.steps", "null"],
    ]


def test_a_run_with_nothing_logged_has_no_empty_sections():
    root = page(run())
    assert texts(root, ".//h2") == ["Results", "Config"]
    assert "No results yet." in text(root)


def test_one_chart_for_each_metric_that_moves():
    def lines(n):
        train = {"train/lr": 0.1 / n, "train/loss": 1 / n, "train/a/loss": n, "train/level": 1}
        val = {"val/recall": n / 4, "val/recall_mean": 0.3, "val/loss": 0.3, "val/count": n}
        return [{"step": n, **train}, {"step": n, **val, "val/by_class": {}, "a/loss": n}]

    root = page(run(metrics=[*lines(1), *lines(2), {"step": 2, "test/once": 1}]))
    assert {title: texts(card(root, title), "ul/li") for title in texts(root, ".//h3")} == {
        "loss": ["train", "val"],
        "a/loss": ["train", "held out"],
        "recall": ["val", "recall_mean"],
        "lr": ["train"],
    }
    assert texts(root, ".//h3")[-2:] == ["recall", "lr"]


def test_time_is_divided_and_a_run_whose_work_was_not_clocked_shows_none():
    shown = card(page(run(speed=SPEED)), "Time and memory last launch, without start-up")
    assert texts(shown, ".//dd") == ["3.3 min", "12.5", "900.0 MB"]
    assert texts(shown, "ul/li")[:2] == ["steps 2.5 min (75%)", "waiting for data 30.0 s (15%)"]
    solved = SPEED | {"seconds": {"step": 0, "saving": 0.1}}
    assert "Time and memory" not in text(page(run(speed=solved)))


def test_a_gallery_that_repeats_a_preview_is_merged_with_it():
    a, b, c = ({"jpeg": name, "caption": [name, "same"], "wide": True} for name in "abc")
    gallery = {"type": "gallery", "title": "masks", "items": [b, c]}
    root = page(run(panels=[gallery], previews={1: [a], 2: [b]}))
    assert [image.get("src")[-1] for image in root.iter("img")] == ["a", "b", "c"]
    assert texts(card(root, "masks"), ".//p") == ["Step 1", "Step 2", "same"]


def test_points_lie_at_their_ticks():
    chart = loss_chart([0.0, 0.4, 1.0])
    xs = {t.text: float(t.get("x")) for t in chart.findall(".//text[@class='x']")}
    ys = {t.text: float(t.get("y")) for t in chart.findall(".//text[@class='y']")}
    assert list(xs) == ["1", "2", "3"]
    assert list(ys) == ["0", "0.2", "0.4", "0.6", "0.8", "1.0"]
    assert ys["1.0"] < ys["0"]
    expected = [(xs["1"], ys["0"]), (xs["2"], ys["0.4"]), (xs["3"], ys["1.0"])]
    assert points(chart.find("svg/g/polyline")) == expected


def assert_sound(chart):
    _, _, width, height = map(float, chart.find("svg").get("viewbox").split())
    drawn = points(chart.find("svg/g/polyline"))
    assert drawn and all(0 <= x <= width and 0 <= y <= height for x, y in drawn)
    for axis in "xy":
        labels = texts(chart, f".//text[@class='{axis}']")
        assert 1 <= len(labels) == len(set(labels)) <= 8


@pytest.mark.parametrize(
    "values", [[0.5], [0], [0.0] * 3, [-7, -7], [1, 1 + 1e-7], [5e-324, 0], [1e-199, 1, 9e299]]
)
def test_degenerate_curves_are_drawn(values):
    assert_sound(card(page(run(panels=[curve({"a": list(enumerate(values))})])), "curve"))


NUMBERS = st.floats(-9e299, 9e299) | st.integers()


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=6))
def test_any_finite_points_are_drawn_inside_the_chart(pairs):
    assert_sound(card(page(run(panels=[curve({"a": pairs})])), "curve"))


def test_values_that_are_not_finite_are_counted():
    chart = loss_chart([1.0, math.nan, math.inf, None, "nan", 0.5])
    assert len(points(chart.find("svg/g/polyline"))) == 2
    assert "4 of 6 values not finite" in text(chart)
    assert texts(loss_chart([math.nan]), "p") == ["train: 1 of 1 values not finite."]
    assert "No values." in text(page(run(panels=[curve({"a": []})])))


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    values = [1.0] * 100_000
    values[54_321] = 2.0
    chart = loss_chart(values)
    top = float(chart.findall(".//text[@class='y']")[-1].get("y"))
    assert len(points(chart.find("svg/g/polyline"))) <= 250
    assert min(y for _, y in points(chart.find("svg/g/polygon"))) == top
    assert "Averaged" in text(chart)


def test_a_solved_run_shows_its_sweep_on_a_log_axis_and_no_one_point_charts():
    sweep = curve({"val": [[10.0**power, 0.9] for power in range(-2, 3)]})
    root = page(run(metrics=[{"step": 0, "val/accuracy": 0.9}], panels=[sweep]))
    assert texts(root, ".//h3") == ["curve"]
    assert texts(root, ".//text[@class='x']") == ["0.01", "0.1", "1", "10", "100"]


def test_table_panel():
    panel = {"type": "table", "title": "t", "columns": list("abcd"), "rows": [["x", 3, 0.5, None]]}
    assert rows(card(page(run(panels=[panel])), "t")) == [
        ["a", "b", "c", "d"],
        ["x", "3", "0.5000", "\N{EN DASH}"],
    ]


def test_a_matrix_is_shaded_by_share_of_the_row():
    panel = matrix(["a", "b", "c"], [[0, 0, 30], [0, 1, 10], [1, 1, 2]])
    shown = card(page(run(panels=[panel])), "matrix")
    assert rows(shown)[1:] == [["a", "30", "10", ""], ["b", "", "2", ""], ["c", "", "", ""]]
    shades = [cell.get("style") for cell in shown.findall(".//td[@style]")]
    assert shades == ["--share:0.75", "--share:0.25", "--share:1.00"]


def test_a_large_matrix_shows_the_worst_confusions_and_keeps_row_totals():
    cells = [[i, i, 49] for i in range(1000)] + [[i, (i + 7) % 1000, 1] for i in range(1000)]
    panel = matrix([f"c{i}" for i in range(1000)], [*cells, [900, 300, 25]])
    shown = card(page(run(panels=[panel])), "matrix")
    head, first, *rest = rows(shown)
    assert len(rest) == 19
    assert "20 most confused of 1,000 classes" in text(shown)
    filled = {name: count for name, count in zip(head, first, strict=True) if count}
    assert filled == {"": "c900", "c900": "49", "c300": "25", "(all others)": "1"}


@pytest.mark.parametrize(
    ("panel", "message"),
    [
        ({"type": "video"}, "unknown type 'video'"),
        ({"type": "table", "title": "t"}, "malformed"),
        (matrix(["a"], [[0, -1, 1]]), "out of range"),
        (matrix(["a"], [[0, 0, "many"]]), "malformed"),
        (curve([1]), "malformed"),
        ("text", "malformed"),
    ],
)
def test_a_bad_panel_becomes_a_note(panel, message):
    root = page(run(panels=[panel, curve({"a": [[1, 2]]})]))
    assert message in text(root.find("body"))
    assert texts(root, ".//h3") == ["curve"]


def test_comparison():
    first = run(
        "a",
        results={"val": {"accuracy": 0.5}},
        metrics=losses([2, 1]),
        config={"seed": 0, "lr": 0.1, "ema": None},
    )
    second = run(
        "b",
        results={"val": {"accuracy": 0.75, "top5": 1.0}},
        metrics=losses([3, 2, 1]),
        config={"seed": 0, "lr": 0.2},
    )
    root = page(first, second)
    assert rows(root.find(".//table")) == [
        ["run", "val accuracy", "val top5"],
        ["a", "0.5000", "\N{EN DASH}"],
        ["b", "0.7500", "1.0000"],
    ]
    assert texts(card(root, "train/loss"), "ul/li") == ["a", "b"]
    assert len({line.get("class") for line in card(root, "train/loss").findall("svg/g")}) == 2
    assert rows(card(root, "Keys that differ"))[1:] == [
        ["lr", "0.1", "0.2"],
        ["ema", "null", "\N{EN DASH}"],
    ]
    twice = page(first, first)
    assert "The configs are the same." in text(twice)
    assert len(card(twice, "train/loss").findall("svg/g")) == 2


def test_runs_of_one_name_and_of_different_tasks_are_kept_apart(tmp_path):
    first = stored_run(tmp_path / "a/run", 0.5, settings={"size": 1, "ours": 0})
    second = stored_run(tmp_path / "b/run", 0.7, settings={"size": 2, "ours": 0})
    other = stored_run(tmp_path / "c/other", 9.0, settings={"theirs": 0}, task="game")
    root = written(tmp_path / "report.html", first, second, other, first)
    assert [row[0] for row in rows(card(root, "toy"))[1:]] == ["a/run", "b/run best by val score"]
    assert rows(card(root, "game"))[1:] == [["other", "9.0000", "4"]]
    assert texts(card(root, "train/loss (toy)"), "ul/li") == ["a/run", "b/run"]
    assert [row[0] for row in rows(card(root, "Keys that differ"))[1:]] == ["task.type", "size"]


HOLD = """import fcntl, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX)
print(flush=True)
input()"""


def test_a_run_is_live_only_while_a_process_holds_it(tmp_path):
    folder = stored_run(tmp_path / "run", 0.9)
    folder.update(status="running")

    def state(to):
        root = written(to, folder)
        assert texts(card(root, "val 4 samples"), ".//dd") == ["0.5000"]
        return text(root.find("body/header/span")), root.find(".//*[@id='live']") is not None

    command = [sys.executable, "-S", "-c", HOLD, folder.path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert state(folder.report) == ("running", True)
        assert state(tmp_path / "copy.html") == ("running", False)
        owner.kill()
    assert state(folder.report) == ("interrupted", False)


def test_damaged_files_are_named(tmp_path):
    folder = stored_run(tmp_path / "run", 0.9)
    with folder.metrics.path.open("a") as file:
        file.write("\0\0\n")
    assert "line 5 of metrics.jsonl is damaged" in text(written(folder.report, folder))
    folder.config.write_text("{")
    with pytest.raises(InputError, match=r"config\.yaml cannot be read"):
        write_report([folder], folder.report)


@pytest.mark.parametrize("copies", [1, 2])
def test_names_stay_text(copies):
    def everywhere(name):
        view = run(
            name,
            facts={name: name},
            results={name: {name: 1}},
            metrics=[{"step": n, f"{name}/{name}": n, "event": name} for n in (1, 2)],
            error=name,
            config={name: [name]},
            panels=[
                {"type": name},
                {"type": "table", "title": name, "columns": [name], "rows": [[name]]},
                {"type": "gallery", "title": name, "items": [{"jpeg": name, "caption": [name]}]},
                matrix([name], [[0, 0, 1]]) | {"title": name, "rows": name, "columns": name},
                curve({name: [[1, 2]]}, name, name),
            ],
        )
        return page(*[view] * copies)

    def structure(root):
        return [(element.tag, list(element.attrib)) for element in root.iter()]

    root = everywhere('"\' x="><b>&amp;\N{SNOWMAN}\udce9\0')
    assert structure(root) == structure(everywhere("plain"))
    assert text(root.find(".//figcaption")) == '"\' x="><b>&amp;\N{SNOWMAN}\\udce9\\x00'


def test_the_page_is_self_contained():
    gallery = {"type": "gallery", "title": "g", "items": [{"jpeg": "/9j/", "caption": []}]}
    root = page(run(panels=[gallery]))
    policy = root.find("head/meta[@http-equiv='Content-Security-Policy']").get("content")
    assert "default-src 'none'" in policy
    assert "script-src 'sha256-" in policy
    assert [e.get("src") for e in root.findall(".//*[@src]")] == ["data:image/jpeg;base64,/9j/"]
    assert root.findall(".//*[@href]") == []
    assert "prefers-color-scheme: dark" in root.find("head/style").text


def test_a_comparison_marks_the_best_and_warns_of_other_validation_data(tmp_path, caplog):
    def compared(runs):
        write_report(runs, tmp_path / "all.html")
        page = (tmp_path / "all.html").read_text()
        return re.findall(r"(\w+)</span> <span[^>]*>best by val score", page), page

    runs = [
        stored_run(tmp_path / name, score) for name, score in zip("abc", (2, 3, 1), strict=True)
    ]
    runs[0].update(results={"test": {"score": 9, "count": 4}, "val": {"score": 2, "count": 4}})
    best, page = compared(runs)
    assert best == ["b"] and "sets differ" not in page + caplog.text
    lowest = stored_run(tmp_path / "d", 4, settings={"evaluation": {"goal": "min"}})
    runs[1].update(data={"val": {"digest": "other"}})
    best, page = compared([lowest, *runs])
    assert best == ["c"] and "other data than d: b." in page and "sets differ" in caplog.text
