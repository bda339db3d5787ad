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
        self._began = time.monotonic()
        self._seconds: dict[str, float] = {}

    def begin(self, phase: str) -> None:
        self._end_phase()
        self.activity = Activity(phase, 0.0, time.monotonic())

    def advance(self, done: float) -> None:
        """Within the phase that has begun."""
        assert self.activity
        self.activity = Activity(self.activity.phase, done, time.monotonic())

    def finish(self) -> dict[str, float]:
        """The seconds in each phase since the rank last stepped, or since `forget`."""
        self._end_phase()
        seconds, self.activity = {phase: round(spent, 3) for phase, spent in self._seconds.items()}, None
        self.forget()
        return seconds

    def forget(self) -> None:
        self._seconds, self._began = {}, time.monotonic()

    def _end_phase(self) -> None:
        began, self._began = self._began, time.monotonic()
        if self.activity:
            self._seconds[self.activity.phase] = self._seconds.get(self.activity.phase, 0) + self._began - began
