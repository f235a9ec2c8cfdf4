"""The pages in a real browser."""

import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from report_helpers import SPEED, stored_run

from modelyard.anonymizer import review
from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.destination import OutputRecord
from modelyard.runs.report import build
from modelyard.runs.report.build import write_report
from modelyard.runs.report.live import LiveReport
from modelyard.runs.report.thumbnails import thumbnail

NAME = "<img src=x onerror=alert(1)><b>&amp;" + "long" * 20
# Playwright switches off background traffic. What is left finds no host by name.
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]

# The lowest WCAG contrast of any text against what is painted behind it.
LOWEST_CONTRAST = """() => {
  const parts = (color) => color.match(/[\\d.]+/g).map(Number);
  const behind = (element) => {
    if (!element) return [255, 255, 255];
    const [r, g, b, alpha = 1] = parts(getComputedStyle(element).backgroundColor);
    return behind(element.parentElement).map((v, i) => [r, g, b][i] * alpha + v * (1 - alpha));
  };
  const linear = (v) => (v <= 10 ? v / 3294 : ((v / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const written = [...document.body.querySelectorAll(":not(script, title)")].filter((element) =>
    [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE));
  return Math.min(...written.map((element) => {
    const style = getComputedStyle(element);
    const ink = parts(element instanceof SVGElement ? style.fill : style.color);
    const ratio = light(ink) / light(behind(element));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        sandbox = os.geteuid() != 0  # it does not start with one as root
        options = {"executable_path": program, "chromium_sandbox": sandbox, "args": QUIET}
        with playwright.chromium.launch(**options) as browser:
            yield browser


def is_local(request):
    return request.is_navigation_request() and request.url.startswith("file:")


@pytest.fixture(scope="module")
def shared_tab(browser):
    tab, faults = browser.new_page(viewport={"width": 360, "height": 740}), []
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(error.message))
    tab.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    tab.on("request", lambda request: is_local(request) or faults.append(request.url))
    return tab, faults


@pytest.fixture
def tab(shared_tab):
    """Any request, console message, script error or dialog fails the test."""
    tab, faults = shared_tab
    faults.clear()
    yield tab
    tab.goto("about:blank")
    assert faults == []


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
    card = {"score": 0.4, "time": 1.0, "found": 1, "pictures": [picture(0, (640, 480))]}
    records = [OutputRecord(NAME, people=1, frames=9, cards=[card]), OutputRecord(f"{NAME}.png")]
    job = AnonymizeJob(bodies=NAME, method="pixelate")
    page = review.render(job, records, [NAME], [NAME], current=[NAME], stale=[f"{NAME}.png"])
    (root / "review.html").write_text(page, "utf-8")
    return {path.stem: path.as_uri() for path in root.glob("*.html")}


@pytest.mark.parametrize("name", ["run", "comparison", "review"])
def test_a_page_fits_a_phone_is_readable_and_shows_markup_as_text(tab, pages, name):
    tab.goto(pages[name])
    tab.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.inner_text("body").count(NAME) >= 5
    assert tab.locator("b, [onerror]").count() == 0
    assert min(tab.evaluate("[...document.images].map((each) => each.naturalWidth)")) > 0
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        assert 4.5 <= tab.evaluate(LOWEST_CONTRAST) <= 21
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_review_names_its_method_and_detector(tab, pages):
    tab.goto(pages["review"])
    assert f"pixelate; found by {NAME} at a score of 0.3" in tab.inner_text(".facts")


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
