"""What has gone wrong with one expert group, for the status and the metrics."""

import time
from collections import Counter
from typing import Any

from moray.messages.status import Fault


class History:
    def __init__(self) -> None:
        self.last_failure: str | None = None
        self._last_fault: Fault | None = None
        self._faults: Counter[tuple[int, str, str]] = Counter()
        self._restarts, self._seconds = 0, 0.0
        self._paused_at: float | None = None

    def record(self, fault: Fault) -> None:
        self._faults[fault.rank, fault.cause, fault.phase] += 1
        self._last_fault = fault

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self, planned: bool) -> float:
        """The length of the pause that has now ended."""
        seconds, self._paused_at = self._pause_seconds, None
        self._seconds += seconds
        if not planned:
            self._restarts += 1
        return seconds

    def status(self) -> dict[str, Any]:
        return {
            "restarts": self._restarts,
            "recovery_seconds": self._seconds + self._pause_seconds,
            "last_failure": self.last_failure,
            "last_fault": self._last_fault and self._last_fault._asdict(),
            "faults": [
                {"rank": rank, "cause": cause, "phase": phase, "count": count}
                for (rank, cause, phase), count in self._faults.items()
            ],
        }

    @property
    def _pause_seconds(self) -> float:
        return 0.0 if self._paused_at is None else time.monotonic() - self._paused_at
