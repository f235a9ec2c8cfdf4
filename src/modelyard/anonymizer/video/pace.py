"""One even measure of progress for two passes, of which the search runs seconds ahead."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Pace:
    """Counts a frame partly when it is searched and partly when written, by what each costs."""

    def __init__(self, total: int, advance: Callable[[int], None]) -> None:
        self._total, self._advance = total, advance
        self._began = time.monotonic()
        self._searched = self._written = self._shown = 0
        self._writing = 0.0  # seconds

    def searched(self) -> None:
        self._searched += 1
        self.show()

    @contextmanager
    def writing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._writing += time.monotonic() - began
        self._written += 1
        self.show()

    def show(self) -> None:
        searched = min(self._searched, self._total)
        search = (time.monotonic() - self._began - self._writing) / max(searched, 1)
        write = self._writing / max(self._written, 1)
        share = write / (search + write) if write else 0
        done = min(round(searched * (1 - share) + self._written * share), self._total)
        self._advance(step := max(done - self._shown, 0))
        self._shown += step
