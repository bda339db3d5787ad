"""The recent load that plans are made from."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    def samples(self) -> NDArray[np.int64]:
        """`[samples, layers, experts]`, which add up to `expert_load`."""
        return np.stack([sample.experts for sample in self._samples])

    @property
    def rank_load(self) -> Floats:
        """`[layers, ranks]`, each sample by the placement that served it."""
        return np.asarray(sum(sample.ranks for sample in self._samples))

    def significant_samples(self, table: Placement) -> NDArray[np.int64]:
        """The samples, but no load for the layers that `table` balances as well as so few tokens can tell.

        Of R ranks that each expect n tokens, chance alone puts the busiest about sqrt(2 n ln R) above the mean.
        """
        per_rank, ranks = rank_load(self.expert_load, table), table.shape[1]
        mean = per_rank.mean(1)
        chance = np.sqrt(2 * mean * (1 - 1 / ranks) * np.log(ranks))
        return np.where((per_rank.max(1) - mean > chance)[:, None], self.samples, 0)
