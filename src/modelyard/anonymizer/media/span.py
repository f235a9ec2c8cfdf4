"""Reading a part of a video as if it were the whole."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from modelyard.console import progress
from modelyard.data.media.video import VideoReader
from modelyard.errors import SampleError

_ROUNDING = 1e-3  # seconds; Matroska's times are no finer


class SpanReader(VideoReader):
    """The frames and the sound from `start` until `end`, in seconds as a player counts them.

    Earlier frames are decoded too, since only that tells how many there are.
    """

    def __init__(self, path: Path, start: float, end: float | None) -> None:
        super().__init__(path)
        self._start, self._end = start, math.inf if end is None else end
        self._origin = Fraction(max(self.container.start_time or 0, 0), self.av.time_base)
        self._shift = Fraction(0)
        self._sound = deque[Any]()
        self.skipped = 0
        """How many frames come before the span. Known once its first frame is read."""

    @property
    def length(self) -> int:
        whole = super().length
        seconds = (self.container.duration or 0) / self.av.time_base
        rate = whole / seconds if seconds else self.rate
        last = whole if self._end == math.inf else min(whole, round(self._end * rate))
        return max(last - round(self._start * rate), min(whole, 1))

    def output_time(self, frame: Any) -> float:
        return float(frame.pts * frame.time_base - self._origin)

    def input_time(self, frame: Any) -> float:
        return float(frame.pts * frame.time_base - self._origin + self._shift)

    def frames(self, other: Callable[[Any], None] | None = None) -> Iterator[Any]:
        """The frames, moved to the start of the file, as is the sound that goes to `other`."""
        if not self._start and self._end == math.inf:
            yield from super().frames(other or (lambda packet: None))
            return

        def pass_on(packet: Any) -> None:
            if other and packet.stream.type == "audio" and self._holds(packet):
                self._sound.append(packet)

        frames = super().frames(pass_on)
        frame = self._first(frames)
        while frame is not None and not self._is_late(frame):
            self._hand_over(other)
            frame.pts -= round(self._shift / self.stream.time_base)
            yield frame
            frame = next(frames, None)
        # Sound may be stored well after the frames that it belongs to.
        waiting = {each.index for each in self.container.streams.audio if other and frame}
        packets = self.packets()
        while waiting and (packet := next(packets, None)) is not None:
            if packet.pts is not None and self._is_late(packet):
                waiting.discard(packet.stream.index)
            pass_on(packet)
        self._hand_over(other)

    def _first(self, frames: Iterator[Any]) -> Any:
        time, title = 0.0, f"{self.path.name}, up to the span"
        with progress(title, round(self._start * self.rate), "frames") as advance:
            for frame in frames:
                if self._is_late(frame):
                    raise SampleError(f"{self.path}: has no frame from video.start to video.end")
                if not self._start:
                    return frame
                if (time := self._time(frame)) >= self._start - _ROUNDING:
                    self._shift, self._start = frame.pts * frame.time_base - self._origin, time
                    return frame
                self.skipped += 1
                advance(1)
        raise SampleError(f"{self.path}: its last frame, at {time:g} s, is before video.start")

    def _holds(self, packet: Any) -> bool:
        """Sound is not encoded again, so a packet is kept only if all of it is in the span."""
        if packet.pts is None:
            return False
        start, length = self._time(packet), (packet.duration or 0) * packet.time_base
        return (not self._start or start >= self._start) and start + length <= self._end

    def _hand_over(self, other: Callable[[Any], None] | None) -> None:
        while other and self._sound:
            if self._holds(packet := self._sound.popleft()):
                shift = round(self._shift / packet.time_base)
                packet.pts -= shift
                packet.dts = None if packet.dts is None else packet.dts - shift
                other(packet)

    def _time(self, stored: Any) -> float:
        """Of a frame or a packet that has not been moved."""
        return float(stored.pts * stored.time_base - self._origin)

    def _is_late(self, stored: Any) -> bool:
        return self._time(stored) >= self._end - _ROUNDING
