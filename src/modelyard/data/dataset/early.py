"""Decodes images into the cache on a spare core, while the command imports torch.

It stores only pixels, under the keys that the scan will look up, so it can change no result.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from modelyard import console
from modelyard.data.config import DataConfig
from modelyard.data.threads import cores

_LONGEST_SECONDS = 30
"""It ends by itself, in case the command is killed."""


@contextmanager
def decoding_meanwhile(config: DataConfig, side: int) -> Iterator[None]:
    """In a process, since imports hold the GIL. It is stopped when the block ends."""
    is_alone = console.owns_process and "RANK" not in os.environ
    can_fork = sys.platform == "linux" and "torch" not in sys.modules
    locations = filter(None, (config.train, config.val, config.test))
    is_local = all(map(os.path.isdir, locations))
    child = None
    if is_alone and can_fork and is_local and cores() > 1:
        with suppress(OSError):
            child = os.fork() or _be_the_child(config, side)
    try:
        yield
    finally:
        if child:
            with suppress(OSError):  # A command that inherits an ignored SIGCHLD cannot wait.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _be_the_child(config: DataConfig, side: int) -> NoReturn:
    """It says nothing: the command itself will meet, and report, whatever is wrong."""
    try:
        signal.alarm(_LONGEST_SECONDS)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        _decode(config, side)
    finally:
        os._exit(0)


def _decode(config: DataConfig, side: int) -> None:
    import numpy as np

    from modelyard.data.cache import Cache
    from modelyard.data.dataset.formats import open_sources
    from modelyard.data.dataset.image_set import ImageSet
    from modelyard.data.dataset.scan import examine
    from modelyard.data.sources.files import FileSource
    from modelyard.errors import SampleError

    cache = Cache()
    for split, source in open_sources(config).items():
        if isinstance(source, FileSource):
            rows, digests = np.arange(len(source)), np.zeros(len(source), np.uint64)
            images = ImageSet(source, side, cache, rows, rows, digests, draft=split == "train")
            for index in range(len(images)):
                with suppress(SampleError):
                    examine(images, index)
