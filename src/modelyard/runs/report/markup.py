"""The pieces of every HTML page. Whatever did not come from `tag` is escaped."""

import base64
import hashlib
import html
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import TypeGuard

# Lone surrogates, from file names that are not UTF-8, cannot be encoded; controls are invisible.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_LONG = 40  # characters, above which a cell may break anywhere
_VOID = {"img", "input", "meta"}


class Html(str):
    """Text that is already markup."""


def tag(element: str, /, *children: object, **attributes: object) -> Html:
    """An element. `class_` is written `class`, and `aria_label` is written `aria-label`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if element in _VOID:
        return Html(f"<{element}{written}>")
    inner = "".join(child if isinstance(child, Html) else _escape(child) for child in children)
    return Html(f"<{element}{written}>{inner}</{element}>")


def _escape(value: object) -> str:
    return html.escape(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)))


def script_data(name: str, value: object) -> Html:
    """JSON for the page's script, in an element with this id."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", Html(text), type="application/json", id=name)


def page(
    command: str,
    title: str,
    *content: Html,
    badge: Html | None = None,
    css: str = "",
    js: str = "",
    shows_files: bool = False,
) -> str:
    """A whole offline page. It encodes as UTF-8, whatever text it holds.

    `css` and `js` follow the report's own. With `shows_files` it may show local images and videos.
    """
    style, script = (
        Html(files("modelyard.runs.report").joinpath(name).read_text("utf-8") + more)
        for name, more in (("report.css", css), ("report.js", js))
    )
    # The run may be someone else's: whatever it holds, the page loads nothing and runs only this.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    media = "img-src 'self' file:; media-src 'self' file:" if shows_files else "img-src data:"
    policy = (
        f"default-src 'none'; {media}; script-src 'sha256-{digest}'; "
        "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title, " \N{MIDDLE DOT} modelyard"),
        tag("style", style),
    )
    header = tag("header", note(f"modelyard {command}"), tag("h1", title), badge or "")
    body = tag("body", header, *content, tag("script", script))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def section(title: str, content: Sequence[Html], layout: str = "cards") -> Html:
    """A titled section, or nothing if there is no content."""
    if not any(content):
        return Html()
    return tag("section", tag("h2", title), tag("div", *content, class_=layout))


def panel_box(title: object, *content: Html, wide: bool = False) -> Html:
    return tag("article", tag("h3", title), *content, class_="card wide" if wide else "card")


def fold(summary: str, *content: Html) -> Html:
    return tag("details", tag("summary", summary), *content, class_="card wide")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def pairs(values: Mapping[str, object], style: str) -> Html:
    """Labelled values, without those that are None."""
    shown = (
        tag("div", tag("dt", name), tag("dd", number(value) if is_number(value) else value))
        for name, value in values.items()
        if value is not None
    )
    return tag("dl", *shown, class_=style)


def figure(jpegs: Iterable[str], caption: Iterable[object]) -> Html:
    """Images from `thumbnails.thumbnail`, above a caption."""
    images = (tag("img", src=f"data:image/jpeg;base64,{jpeg}", alt="") for jpeg in jpegs)
    lines = tag("figcaption", *(tag("div", line) for line in caption))
    return tag("figure", *images, lines)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def number(value: float) -> str:
    """Whole numbers in full, others to four digits or decimals."""
    if isinstance(value, int):
        return f"{value:,}"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 10 else f"{value:.4g}"


class Shown(str):
    """A number's text in a table, with the exact value that it sorts by."""

    value: float

    def __new__(cls, text: str, value: float) -> "Shown":
        shown = super().__new__(cls, text)
        shown.value = value
        return shown


def table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table that sorts by any column, and scrolls if it is large. None is shown as a dash."""
    grid = [[Shown(number(v), v) if is_number(v) else v for v in row] for row in rows]
    numeric = {i for row in grid for i, value in enumerate(row) if isinstance(value, Shown)}

    def cell(index: int, value: object) -> Html:
        style = "number" if index in numeric else "long" if len(str(value)) > _LONG else None
        if value is None:
            return tag("td", "\N{EN DASH}", class_=f"{style or ''} empty".strip())
        exact = value.value if isinstance(value, Shown) and math.isfinite(value.value) else None
        return tag("td", value, class_=style, data_value=exact)

    headings = (
        tag(
            "th",
            tag("button", name) if name and len(grid) > 1 else name,
            class_="number" if index in numeric else None,
        )
        for index, name in enumerate(columns)
    )
    body = (tag("tr", *(cell(*each) for each in enumerate(row))) for row in grid)
    whole = tag("table", tag("thead", tag("tr", *headings)), tag("tbody", *body))
    return tag("div", whole, class_="scroll")
