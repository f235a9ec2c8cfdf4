"""How much a server takes from its clients. Together, these limits bound its memory."""

from dataclasses import dataclass

MEGA = 10**6


@dataclass(frozen=True)
class Limits:
    """What one request, and all of them together, may ask."""

    body_bytes: int = 32 * MEGA
    pixels: int = 64 * MEGA
    """Of one image."""
    queue: int = 256
    """Places for requests that are not answered yet. A form takes one for each file."""
    upload_seconds: float = 60

    @property
    def files(self) -> int:
        """In one request."""
        return min(64, self.queue)

    @property
    def held_bytes(self) -> int:
        """Of all the bodies in the queue."""
        return 16 * self.body_bytes
