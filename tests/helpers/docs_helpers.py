"""Reads the commands out of the manual's pages."""

import re
import shlex
from contextlib import suppress

import click

from modelyard.cli.main import modelyard as cli


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(script):
    """The arguments of each `modelyard` in a shell script, up to a redirection."""
    found, pending = [], ""
    for line in script.splitlines(keepends=True):
        pending += line.removesuffix("\\\n")
        if not line.endswith("\\\n"):
            with suppress(ValueError):  # a quotation goes on in the next line
                words, pending = shlex.split(pending, comments=True), ""
                words = words[: min(map([*words, ">", "|"].index, ">|"))]
                if "modelyard" in words[:-1]:
                    found.append(words[words.index("modelyard") + 1 :])
    assert not pending
    return found


def parsed(words):
    return cli.get_command(click.Context(cli), words[0]).make_context(words[0], words[1:]).params
