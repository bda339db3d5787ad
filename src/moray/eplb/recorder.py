"""Recording a server's load as a trace of bounded size."""

import numpy as np
from numpy.typing import NDArray

from moray.eplb.files import Trace, read_recording
from moray.errors import MorayError


class Recorder:
    """All load so far in at most `limit` samples: when they run out, neighbours merge. It continues an earlier file."""

    def __init__(self, path: str, limit: int = 256) -> None:
        self.path, self._limit = path, limit
        self._samples: list[NDArray[np.int64]] = []
        self._span = 1  # additions in a full sample
        self._added = 0
        if (earlier := read_recording(path)) is not None:
            for load in earlier:
                self.add(load)

    def check_model(self, layers: int, experts: int) -> None:
        if self._samples and self._samples[0].shape != (layers, experts):
            raise MorayError(f"{self.path} holds the trace of another model: give another trace_file")

    def add(self, load: NDArray[np.int64]) -> None:
        if self._added == self._limit * self._span:
            self._samples = [sum(self._samples[i : i + 2], np.zeros_like(load)) for i in range(0, self._limit, 2)]
            self._span *= 2
        if self._added % self._span:
            self._samples[-1] = self._samples[-1] + load
        else:
            self._samples.append(load)
        self._added += 1

    @property
    def trace(self) -> Trace:
        return np.stack(self._samples)
