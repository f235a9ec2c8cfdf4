"""The pages in a real browser."""

import time

import numpy as np
import pytest
from browser_helpers import NAME, check_on_a_phone, watched_tab, without_faults
from PIL import Image
from playwright.sync_api import expect
from report_helpers import SPEED, stored_run

from modelyard.runs.report import build
from modelyard.runs.report.build import write_report
from modelyard.runs.report.live import LiveReport
from modelyard.runs.report.thumbnails import thumbnail


def is_local(request):
    return request.is_navigation_request() and request.url.startswith("file:")


@pytest.fixture(scope="module")
def shared_tab():
    with watched_tab(360, 740, is_local) as watched:
        yield watched


@pytest.fixture
def tab(shared_tab):
    """Any request, console message, script error or dialog fails the test."""
    with without_faults(*shared_tab) as tab:
        yield tab


def picture(seed, size):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return thumbnail(Image.fromarray(pixels).resize(size), size)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    labels = [NAME, *"abcdefghijk"]
    cells = [[i, j, n] for i in range(12) for j, n in ((0, 11 - i), (1, i))]
    axes = {"rows": NAME, "columns": NAME}
    item = {"jpeg": picture(0, (240, 180)), "caption": [NAME]}
    panels = [
        {"type": "table", "title": NAME, "columns": [NAME, "n"], "rows": [[NAME, 1], ["a", None]]},
        {"type": "matrix", "title": "matrix", **axes, "labels": labels, "cells": cells},
        {"type": "gallery", "title": "gallery", "items": [item]},
    ]
    scores = {NAME: 9.0, "run10": 1000.0, "run9": -2.5, "tiny": 1e-7, "none": None}
    runs = [
        stored_run(root / name, score, panels, {"note": name}) for name, score in scores.items()
    ]
    for step in (1, 2, 3):
        runs[0].previews.add(
            step, [{"jpeg": picture(step, (900, 99)), "caption": [], "wide": True}]
        )
    runs[0].update(status="failed", error=NAME)
    write_report(runs[:1], root / "run.html")
    write_report(runs, root / "comparison.html")
    return {path.stem: path.as_uri() for path in root.glob("*.html")}


@pytest.mark.parametrize("name", ["run", "comparison"])
def test_a_page_fits_a_phone_is_readable_and_shows_markup_as_text(tab, pages, name):
    tab.goto(pages[name])
    tab.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    check_on_a_phone(tab)


def test_columns_sort_by_mouse_and_keyboard(tab, pages):
    tab.goto(pages["comparison"])
    table = tab.locator("table").first
    names, best = table.locator("td:first-child"), "run10 best by val score"
    table.get_by_role("button", name="val score").click()
    assert names.all_inner_texts() == ["run9", "tiny", NAME, best, "none"]
    tab.keyboard.press("Enter")
    assert names.all_inner_texts() == [best, NAME, "tiny", "run9", "none"]
    assert table.locator("[aria-sort=descending]").all_inner_texts() == ["val score"]
    tab.keyboard.press("Shift+Tab")
    tab.keyboard.press("Space")
    assert names.all_inner_texts() == [NAME, "none", "run9", best, "tiny"]
    assert table.locator("[aria-sort]").all_inner_texts() == ["run"]


def test_the_slider_steps_through_the_previews(tab, pages):
    tab.goto(pages["run"])
    shown = tab.locator(".frame:visible")
    assert [text.strip() for text in shown.all_inner_texts()] == ["Step 3"]
    tab.get_by_role("slider").press("ArrowLeft")
    assert [text.strip() for text in shown.all_inner_texts()] == ["Step 2"]


def stays(tab, seconds):
    """Whether the page goes without a reload. A timer of its own outlasts any that it has set."""
    return tab.evaluate(f"new Promise((done) => setTimeout(() => done(true), {seconds * 1000}))")


def test_a_live_page_reloads_until_its_run_ends(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "REFRESH_SECONDS", 0.4)
    monkeypatch.setattr("modelyard.runs.report.live._CPU_SHARE", 1)
    run = stored_run(tmp_path / "run", 1.0)
    run.update(status="running")
    with run.owned():
        write_report([run], run.report, period=0.4)
        live = LiveReport(run, lambda: SPEED)
        live.start()
        try:
            tab.goto(run.report.as_uri(), wait_until="commit")
            expect(tab.locator(".status")).to_have_text("running", timeout=60_000)
            run.metrics.append(7, {"val/count": 1, "val/score": 0.625})
            expect(tab.locator(".results").first).to_contain_text("0.6250", timeout=60_000)
        finally:
            live.stop()
    run.update(status="finished")
    write_report([run], run.report)
    expect(tab.locator(".status")).to_have_text("finished", timeout=60_000)
    assert stays(tab, 0.5)


def test_a_killed_run_s_page_says_so_and_stops_reloading(tab, tmp_path, monkeypatch):
    run = stored_run(tmp_path / "run", 1.0)
    run.update(status="running")
    earlier = time.time() - 70
    with run.owned(), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: earlier)
        write_report([run], run.report, period=0.2)
    tab.goto(run.report.as_uri())
    assert "probably killed" in tab.inner_text("#live")
    assert stays(tab, 0.5)
