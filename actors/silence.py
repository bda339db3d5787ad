"""How long a rank that serves may be silent before it counts as frozen.

A rank answers heartbeats during a step, so a long prompt causes no silence. A busy host does, and so does a call that
holds the GIL. On such a host steps and heartbeats are slow too, so the limit follows those.
"""

from collections import deque

from moray.messages.status import Heartbeat

LEAST_SILENCE_SECONDS = 10.0
MARGIN = 10
REMEMBERED_HEARTBEATS = 300


class SilenceLimit:
    def __init__(self, step_timeout: float) -> None:
        self._longest = step_timeout
        self._delays: deque[float] = deque(maxlen=REMEMBERED_HEARTBEATS)
        self._last: Heartbeat | None = None

    @property
    def seconds(self) -> float:
        """Outside the step loop nothing has been measured, and a library that loads holds the GIL."""
        if self._last is None or not self._last.stepping:
            return self._longest
        return min(max(MARGIN * max(self._delays, default=0), LEAST_SILENCE_SECONDS), self._longest)

    def observe(self, heartbeat: Heartbeat, late_seconds: float) -> None:
        """Only steps that have ended count: one that waits for a frozen peer says nothing about this rank."""
        last, self._last = self._last, heartbeat
        if last and last.stepping and heartbeat.stepping:
            steps = heartbeat.totals.steps - last.totals.steps
            step_seconds = (heartbeat.totals.step_seconds - last.totals.step_seconds) / max(steps, 1)
            self._delays.append(max(step_seconds, late_seconds))
