"""The layout of `--help`: commands and options under plain headings."""

import re
from collections.abc import Iterable

import click

from modelyard.tasks.registry import BUILT_IN

_COMMANDS = {
    "Start": ("demo", "init", "check"),
    "Train": ("train", "sweep", "eval", "report"),
    "Use a model": ("predict", "chat", "serve", "export", "anonymize", "compose"),
    "Prepare data": ("audit", "pack", "pairs"),
}
_HEADINGS = {
    **{task: f"For {task} runs" for task in BUILT_IN},
    "video": "For videos",
    "generate": "For repainting people",
    "review": "For reviewing the result",
    "onnx": "For --format onnx",
    "hf": "For --format hf",
    "other": "Other options",
}
"""In the order shown. An option's help names its headings by a prefix, as in `vlm, operator: `."""
_LOWER_BOUND = re.compile(r"  \[x>=?\d\]|; x>=?\d(?=\])")


def write_commands(group: click.Group, formatter: click.HelpFormatter) -> None:
    listed = {name for names in _COMMANDS.values() for name in names}
    others = sorted(group.commands.keys() - listed)
    width = max(map(len, group.commands))
    for title, names in (*_COMMANDS.items(), ("Other commands", others)):
        with formatter.section(title):
            formatter.write_dl(
                [(name.ljust(width), group.commands[name].get_short_help_str(99)) for name in names]
            )


def write_options(
    records: Iterable[tuple[str, str]], task: str | None, formatter: click.HelpFormatter
) -> None:
    """In a command for one `task` alone, that task's options are the main ones."""
    main: list[tuple[str, str]] = []
    sections: dict[str, list[tuple[str, str]]] = {key: [] for key in _HEADINGS}
    for flags, text in records:
        flags = flags.replace("INTEGER RANGE", "N").replace("FLOAT RANGE", "X")
        text = _LOWER_BOUND.sub("", text)
        prefix, _, rest = text.partition(": ")
        keys = prefix.split(", ")
        if set(keys) <= _HEADINGS.keys():
            for key in keys:
                (main if key == task else sections[key]).append((flags, rest[0].upper() + rest[1:]))
        else:
            (sections["other"] if "--help" in flags else main).append((flags, text))
    titled = {"Options": main} | {_HEADINGS[key]: rows for key, rows in sections.items()}
    if sections["classify"] == sections["multitask"]:
        titled = {
            title.replace("classify", "classify and multitask"): rows
            for title, rows in titled.items()
            if title != _HEADINGS["multitask"]
        }
    for title, rows in titled.items():
        if rows:
            with formatter.section(title if main else title.replace("Other options", "Options")):
                formatter.write_dl(rows)
