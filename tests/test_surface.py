"""Holds the public surface to surface.txt. Run this file to add new lines there."""

import inspect
import re
from pathlib import Path

import click

import modelyard
from modelyard.cli.keys import config_of, keys_of
from modelyard.cli.main import modelyard as group
from modelyard.tasks import registry

SNAPSHOT = Path(__file__).with_name("surface.txt")


def commands():
    for name, command in {"modelyard": group, **group.commands}.items():
        yield f"command {name}"
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for each in command.params:
            place = f"argument {arguments.index(each) + 1}" if each in arguments else None
            for word in [place] if place else each.opts:
                yield f"command {name} {word}"
                yield from (f"command {name} {word} {c}" for c in getattr(each.type, "choices", ()))


def keys():
    for task in registry.BUILT_IN:
        for key in keys_of(config_of(task)):
            yield f"key {task if key.startswith('task.') else 'all'} {key}"
    for job in registry.JOBS:
        yield from (f"job {job} {key}" for key in keys_of(registry.job_class(job)))


def parameters(name, function):
    """A line for each, so that a further one is an addition and a moved one a removal."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        bare = each.replace(annotation=each.empty)
        if callable(each.default) and each.default is not each.empty:
            bare = f"{each.name}=..."
        positional = each.kind is each.POSITIONAL_OR_KEYWORD
        if each.name != "self":
            yield f"python {name}({f'{place}: ' * positional}{bare})"


def names():
    public = {name: getattr(modelyard, name) for name in modelyard.__all__}
    for name, value in public.items():
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from parameters(name, value)
        if not inspect.isclass(value) or name == "Config":  # whose keys are pinned as such
            continue
        for member in {*vars(value), *inspect.get_annotations(value)}:
            if member.startswith(("_", "model_")) and member != "__init__":
                continue
            yield f"python {name}.{member}"
            if member in getattr(value, "__abstractmethods__", ()):
                yield f"python {name}.{member} is abstract"
            function = getattr(value, member, None)
            if inspect.isroutine(function) and callable(function):
                yield from parameters(f"{name}.{member}", function)


def surface():
    return {*commands(), *keys(), *names()}


def pinned():
    return set(SNAPSHOT.read_text().splitlines())


def test_nothing_public_is_gone():
    now = surface()
    # A call that passes an argument still works once the argument has a default.
    now |= {re.sub(r"=.*\)$", ")", line) for line in now if line.startswith("python ")}
    gone = "\n".join(sorted(pinned() - now))
    assert not gone, f"Users' programs rely on these. Bring them back, if only as aliases:\n{gone}"


def test_what_is_new_is_pinned():
    new = "\n".join(sorted(surface() - pinned()))
    assert not new, f"These could never be removed. If so, run: python {__file__}\n{new}"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
