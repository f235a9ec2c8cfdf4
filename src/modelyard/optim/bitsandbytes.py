"""Imports bitsandbytes, for the 8-bit optimiser and for quantised models."""

import logging
import sys
from types import ModuleType

from modelyard.errors import import_extra


def import_bitsandbytes(purpose: str) -> ModuleType:
    """On some CPUs, it would fetch a kernel from the Hub and run it, if it found the package
    `kernels`. So that package is hidden, and the warning of its absence too."""
    if module := sys.modules.get("bitsandbytes"):
        return module
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return import_extra("bitsandbytes", "8bit", purpose)
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
