"""A task's own views in the report: tables, matrices, galleries and curves."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelyard.runs.report.charts import Series, line_chart
from modelyard.runs.report.markup import Html, figure, note, number, panel_box, table, tag

_MAX_CLASSES = 20


def render_panels(
    panels: Sequence[Mapping[str, Any]], previews: Mapping[int, Sequence[Mapping[str, Any]]]
) -> list[Html]:
    """The panels, and the previews as one more. A gallery that repeats previews is merged in."""
    steps, title, boxes = dict(previews), "Previews", []
    for panel in panels:
        items = panel.get("items") if isinstance(panel, Mapping) else None
        same = [step for step, shown in previews.items() if _holds(items, shown)]
        if items and same:
            steps[same[-1]], title = items, panel.get("title", title)
        else:
            boxes.append(_render(panel))
    return [*boxes, _render({"type": "reel", "title": title, "steps": steps})] if steps else boxes


def _holds(items: object, others: Sequence[Mapping[str, Any]]) -> bool:
    return isinstance(items, list) and all(other in items for other in others)


def _render(panel: Mapping[str, Any]) -> Html:
    """A panel's HTML. A malformed panel becomes a note, so that the others still show."""
    try:
        if panel["type"] not in _RENDERERS:
            return note(f"A panel of the unknown type '{panel['type']}' is not shown.")
        return _RENDERERS[panel["type"]](panel)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        return note(f"A malformed panel is not shown ({type(error).__name__}: {error}).")


def _table(panel: Mapping[str, Any]) -> Html:
    columns = panel["columns"]
    return panel_box(panel["title"], table(columns, panel["rows"]), wide=len(columns) > 5)


def _curve(panel: Mapping[str, Any]) -> Html:
    series = [Series(name, points, i) for i, (name, points) in enumerate(panel["series"].items())]
    return line_chart(panel["title"], panel["x"], series)


def _figures(items: Sequence[Mapping[str, Any]], style: str = "") -> Html:
    if not items:
        return note("No images.")
    # A last caption line that all the images share is shown once.
    ends = {tuple(item["caption"][-1:]) if item.get("wide") else () for item in items}
    shared = ends.pop() if len(ends) == 1 and len(items) > 1 else ()
    figures = [figure([item["jpeg"]], item["caption"][: -len(shared) or None]) for item in items]
    grid = f"gallery {style}".strip()
    layout = "sheets" if any(item.get("wide") for item in items) else grid
    return Html(tag("div", *figures, class_=layout) + "".join(map(note, shared)))


def _gallery(panel: Mapping[str, Any]) -> Html:
    style = "large pairs" if panel.get("pairs") else "large" if panel.get("large") else ""
    return panel_box(panel["title"], _figures(panel["items"], style), wide=True)


def _reel(panel: Mapping[str, Any]) -> Html:
    """Galleries by step, of which a slider shows one."""
    frames = [
        tag("div", note(f"Step {step:,}"), _figures(items), class_="frame")
        for step, items in panel["steps"].items()
    ]
    last = len(frames) - 1
    slider = tag("input", type="range", max=last, value=last, aria_label="Step")
    reel = tag("div", slider, *frames, class_="reel") if last else frames[0]
    return panel_box(panel["title"], reel, wide=True)


def _matrix(panel: Mapping[str, Any]) -> Html:
    labels = panel["labels"]
    counts: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for row, column, count in panel["cells"]:
        if not (0 <= row < len(labels) and 0 <= column < len(labels) and count >= 0):
            raise ValueError(f"the cell {[row, column, count]} is out of range")
        counts[row, column] += count
        totals[row] += count

    shown = _most_confused(counts, len(labels))
    names = [labels[i] for i in shown]
    grid = [[counts[row, column] for column in shown] for row in shown]
    caption = f"Rows: {panel['rows']}. Columns: {panel['columns']}. Shaded by share of the row."
    if len(shown) < len(labels):
        caption += f" Showing the {len(shown)} most confused of {len(labels):,} classes."
        names.append("(all others)")
        for row, line in zip(shown, grid, strict=True):
            line.append(totals[row] - sum(line))

    def heading(name: object) -> Html:
        return tag("th", name if len(str(name)) <= 2 else tag("span", name), title=name)

    def cell(count: int, total: int) -> Html:
        if not count:
            return tag("td")
        share = count / total
        return tag(
            "td",
            number(count),
            title=f"{share:.1%} of the row",
            style=f"--share:{share:.2f}",
            class_="filled",
        )

    head = tag("thead", tag("tr", tag("th"), *map(heading, names)))
    rows = (
        tag("tr", heading(labels[row]), *(cell(count, totals[row]) for count in line))
        for row, line in zip(shown, grid, strict=True)
    )
    matrix = tag("div", tag("table", head, tag("tbody", *rows)), class_="matrix")
    return panel_box(panel["title"], matrix, note(caption), wide=len(shown) > 10)


def _most_confused(counts: Counter[tuple[int, int]], classes: int) -> list[int]:
    """The classes to show. Both sides of a confusion are kept, or it would not be visible."""
    if classes <= _MAX_CLASSES:
        return list(range(classes))
    chosen: dict[int, None] = {}
    for pair in sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair], pair)):
        if len(chosen.keys() | pair) <= _MAX_CLASSES:
            chosen.update(dict.fromkeys(pair))
    return list(chosen)


_RENDERERS: dict[str, Callable[[Mapping[str, Any]], Html]] = {
    "curve": _curve,
    "gallery": _gallery,
    "matrix": _matrix,
    "reel": _reel,
    "table": _table,
}
