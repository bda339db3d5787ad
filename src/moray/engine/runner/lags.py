"""Sequences that are scheduled again before the host knows how many of their drafts were right.

Their chunks assume that none was. attention/shifts.py says how the device corrects that.
"""

from collections import abc
from typing import NamedTuple

import numpy as np

from moray.attention.cache import Ints
from moray.attention.shifts import Shifts
from moray.scheduler.sequence import Chunk, Sequence


class Lag(NamedTuple):
    place: int
    """In `Draws.accepted`."""
    drafts: int
    start: int
    """Of the sequence's next chunk, if no draft is accepted."""
    states: list[int]
    """With recurrent state: the slot that it goes on from, by the number that is accepted."""


Lags = abc.Mapping[Sequence, Lag]
NO_LAGS: Lags = {}


class RowLags(NamedTuple):
    """For each row of a batch."""

    places: Ints
    moves: Ints
    """`[rows, accepted drafts]`. All zero for a row that does not lag."""

    @staticmethod
    def of(chunks: abc.Sequence[Chunk], rows: int, lags: Lags) -> "RowLags | None":
        """None if no row lags."""
        if not lags:
            return None
        places, drafts, row = [0] * rows, [0] * rows, 0
        for sequence, start, end, _ in chunks:
            count = end - start
            if (lag := lags.get(sequence)) and not sequence.done:
                places[row : row + count], drafts[row : row + count] = [lag.place] * count, [lag.drafts] * count
            row += count
        if not (most := max(drafts, default=0)):
            return None
        moves = np.minimum(np.arange(most + 1, dtype=np.int32), np.array(drafts, np.int32)[:, None])
        return RowLags(np.array(places, np.int32), moves)

    def choices(self, parts: list[tuple[int, Shifts]]) -> Ints:
        """As `draft_twins.choose` takes them. Each part comes with the index of its first word."""
        rows = np.concatenate([part.rows for _, part in parts])
        found = np.empty((len(rows), 2 + self.moves.shape[1]), np.int32)
        found[:, 0] = np.concatenate([first + part.indices for first, part in parts])
        found[:, 1] = self.places.take(rows)
        found[:, 2:] = np.concatenate([part.values for _, part in parts])
        return found.compress(self.moves[:, 1].take(rows), 0)
