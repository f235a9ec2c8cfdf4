"""HTML pieces for the report. Whatever did not come from `tag` is escaped."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import TypeGuard

# Lone surrogates, from file names that are not UTF-8, cannot be encoded; controls are invisible.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_VOID = {"img", "meta"}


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


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def number(value: float) -> str:
    """Whole numbers in full, others to four decimals or, if tiny or huge, four digits."""
    if isinstance(value, int):
        return f"{value:,}"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.4g}"


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def card(title: object, *content: Html, wide: bool = False) -> Html:
    return tag("article", tag("h3", title), *content, class_="card wide" if wide else "card")


def table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table that scrolls if it is large, with its numbers aligned right and None as a dash."""
    rows = list(rows)
    numeric = {i for row in rows for i, value in enumerate(row) if is_number(value)}

    def line(element: str, values: Sequence[object]) -> Html:
        shown = [number(v) if is_number(v) else "\N{EN DASH}" if v is None else v for v in values]
        cells = (
            tag(element, v, class_="number" if i in numeric else None) for i, v in enumerate(shown)
        )
        return tag("tr", *cells)

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", columns)), body), class_="scroll")
