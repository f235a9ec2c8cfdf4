"""For tests of the pages in a real browser."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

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


@contextmanager
def watched_tab(width, height, is_allowed):
    """A tab, and a list that gets its console messages, script errors, dialogs and requests."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        sandbox = os.geteuid() != 0  # it does not start with one as root
        options = {"executable_path": program, "chromium_sandbox": sandbox, "args": QUIET}
        with playwright.chromium.launch(**options) as browser:
            tab, faults = browser.new_page(viewport={"width": width, "height": height}), []
            tab.on("console", lambda message: faults.append(message.text))
            tab.on("pageerror", lambda error: faults.append(error.message))
            tab.on("dialog", lambda dialog: faults.append(dialog.type) or dialog.accept())
            tab.on("request", lambda request: is_allowed(request) or faults.append(request.url))
            yield tab, faults


@contextmanager
def without_faults(tab, faults):
    faults.clear()
    yield tab
    tab.goto("about:blank")
    assert not faults, faults


def check_on_a_phone(tab):
    """The page fits, is readable in both colour schemes, and shows NAME as text."""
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
