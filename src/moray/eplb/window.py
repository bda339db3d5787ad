"""What the controller remembers of the load: a sliding window for plans, and a bounded history for traces."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.eplb.files import Trace
from moray.eplb.placement import Floats, Placement, rank_load


class _Sample(NamedTuple):
    steps: int
    experts: NDArray[np.int64]
    ranks: Floats


class LoadWindow:
    """The newest samples that together cover `size` steps. Time without steps does not age it."""

    PARTS = 64
    """Short samples are merged, so that a window of any size holds about this many at most."""

    def __init__(self, size: int, layers: int, experts: int, ranks: int) -> None:
        self._size = size
        self._samples = deque([_Sample(0, np.zeros((layers, experts), np.int64), np.zeros((layers, ranks)))])

    def add(self, steps: int, load: NDArray[np.int64], table: Placement) -> None:
        """`load[layers, experts]` was routed by `table` in the `steps` steps since the last sample."""
        sample = _Sample(steps, load, rank_load(load, table))
        if self._samples[-1].steps * self.PARTS < self._size:
            last = self._samples.pop()
            sample = _Sample(last.steps + steps, last.experts + load, last.ranks + sample.ranks)
        self._samples.append(sample)
        while self.steps - self._samples[0].steps >= self._size:
            self._samples.popleft()

    @property
    def steps(self) -> int:
        return sum(sample.steps for sample in self._samples)

    @property
    def expert_load(self) -> NDArray[np.int64]:
        """`[layers, experts]`"""
        return np.asarray(sum(sample.experts for sample in self._samples))

    @property
    def rank_load(self) -> Floats:
        """`[layers, ranks]`, each sample by the placement that served it."""
        return np.asarray(sum(sample.ranks for sample in self._samples))


class LoadHistory:
    """All load since the start in at most `limit` samples: when they run out, neighbours merge."""

    def __init__(self, limit: int = 256) -> None:
        self._limit = limit
        self._samples: list[NDArray[np.int64]] = []
        self._span = 1  # additions in a full sample
        self._added = 0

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
