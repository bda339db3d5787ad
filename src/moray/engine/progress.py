"""What a rank is doing outside the step loop. The engine thread writes it, and the heartbeat reads it."""

import time
from typing import NamedTuple


class Activity(NamedTuple):
    phase: str
    done: float  # from 0 to 1
    since: float  # time.monotonic() of the last progress


class Progress:
    def __init__(self) -> None:
        self.activity: Activity | None = Activity("starting", 0.0, time.monotonic())
        """None while the rank is in the step loop."""

    def begin(self, phase: str) -> None:
        self.activity = Activity(phase, 0.0, time.monotonic())

    def advance(self, done: float) -> None:
        """Within the phase that has begun."""
        assert self.activity
        self.activity = Activity(self.activity.phase, done, time.monotonic())

    def finish(self) -> None:
        self.activity = None
