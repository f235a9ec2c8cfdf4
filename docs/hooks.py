"""MkDocs' hook. A link to a file outside docs/ works on a git host, and is text on the site."""

import re

from mkdocs.structure.pages import Page


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    outside = re.escape("../" * (page.file.src_uri.count("/") + 1))
    return re.sub(rf"\[([^]]+)\]\({outside}[^)]+\)", r"\1", markdown)
