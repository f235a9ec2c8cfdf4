"""The one way to load a transformers model: whole, quietly, and with no kernels from the hub."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from modelyard.console import log
from modelyard.errors import import_extra

_KERNELS = "USE_HUB_KERNELS"


@contextmanager
def loading(extra: str, purpose: str) -> Iterator[ModuleType]:
    """transformers, set up for loading. That also holds for the models of a diffusers pipeline."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

    transformers = import_extra("transformers", extra, purpose)
    verbosity, kernels = transformers.logging.get_verbosity(), os.environ.get(_KERNELS)
    downloads_show = sys.stderr.isatty() and not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # which hides the hub's too
    if downloads_show:
        enable_progress_bars()
    transformers.logging.set_verbosity_error()  # `load` reports on the weights
    # By default it fetches kernels and runs them. Pipelines pass no argument that would stop it.
    os.environ[_KERNELS] = "NO"
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        del os.environ[_KERNELS]
        os.environ.update({} if kernels is None else {_KERNELS: kernels})


def load(kind: Any, source: object, *, part: bool = False, **options: Any) -> Any:
    """Call it within `loading`. Raises ValueError if any weight would be left random.

    With `part`, the files are known to hold more than this model, such as a second tower.
    """
    model, found = kind.from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    misfits = [name for name, *_ in found["mismatched_keys"]]
    for fault, names in (("are missing", found["missing_keys"]), ("have another shape", misfits)):
        if names:
            raise ValueError(f"{len(names):,} of its weights {fault}, such as {min(names)}")
    if (unused := found["unexpected_keys"]) and not part:
        log.warning(f"{len(unused):,} weights of {source} are not used, such as {min(unused)}")
    return model


def cause_of(error: Exception) -> str:
    """The first line of a library's message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
