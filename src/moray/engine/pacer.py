"""How often a rank publishes its outputs while it replays graphs.

Each publication costs Ray's threads up to a millisecond under the GIL. That is free while the engine thread waits for
the device. Where a step leaves no such wait, the device would wait instead, so a few steps' outputs go together.
"""

LONGEST_HOLD = 0.016
"""Seconds. Steps that take longer are always published."""
BUSY_SHARE = 0.75
"""Of a step. If the host has needed more, too little is left for Ray."""


class PublishPacer:
    """Its arguments are times in seconds."""

    def __init__(self) -> None:
        self._collected_at = self._published_at = self._busy_from = 0.0

    def collected(self, now: float, *, waited: bool) -> None:
        """A step's tokens are here. If the host had not `waited` for them, it is behind the device."""
        step = now - self._collected_at
        self._collected_at = now
        self._busy_from = now + BUSY_SHARE * step if waited else now

    def published(self, now: float) -> None:
        self._published_at = now

    def holds(self, now: float) -> bool:
        return self._busy_from <= now < self._published_at + LONGEST_HOLD
