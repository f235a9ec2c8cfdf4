"""MkDocs' hook. A link to a file outside docs/ works on a git host, and is text on the site."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\[([^]]+)\]\(\.\./[^)]+\)", r"\1", markdown)
