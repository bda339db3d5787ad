"""Steps of the target that a draft model has yet to follow.

Following each at once would read the draft model's weights in every step, even while it makes no drafts.
"""

from collections import abc
from typing import NamedTuple

from torch import Tensor

from moray.engine.setup.drafts import BACKLOG_ROWS
from moray.messages.plan import Vote
from moray.scheduler.sequence import Chunk, Sequence

LARGEST_STEP = 2048
"""One with more rows on some rank is followed at once, or a long prefix might be cached without the draft's keys."""


class Stretch(NamedTuple):
    """Consecutive tokens of a sequence."""

    start: int
    rows: list[int]
    """In `StepBacklog.states`."""


_NONE = Stretch(-1, [])


class StepBacklog:
    def __init__(self, given: Tensor, ranks: int) -> None:
        """`given` is where a draft model takes the target's states from."""
        self._capacity = min(BACKLOG_ROWS, len(given))
        self.states = given.new_empty(self._capacity, given.shape[1])
        self.tokens = [0] * ranks
        """Of each rank in the group."""
        self._stretches: dict[Sequence, Stretch] = {}

    def may_wait(self, votes: abc.Sequence[Vote]) -> bool:
        """Whether this step belongs here, if need be once the earlier ones are taken."""
        return max(vote.tokens for vote in votes) <= min(LARGEST_STEP, self._capacity)

    def has_room(self, votes: abc.Sequence[Vote]) -> bool:
        return all(tokens + vote.tokens <= self._capacity for tokens, vote in zip(self.tokens, votes, strict=True))

    def add(self, chunks: list[Chunk], states: Tensor, votes: abc.Sequence[Vote], leader: int) -> None:
        """`leader` is the first rank of its TP group. Each step sorts its own rows, so that `take` holds up none."""
        row, count = self.tokens[leader], votes[leader].tokens
        if count:
            self.states[row : row + count] = states[:count]
        self.tokens = [tokens + vote.tokens for tokens, vote in zip(self.tokens, votes, strict=True)]
        stretches = self._stretches
        for sequence, start, end, _ in chunks:
            first, rows = stretches.get(sequence, _NONE)
            if first + len(rows) != start:  # it is new, or has begun again since
                _, rows = stretches[sequence] = Stretch(start, [])
            if end - start == 1:  # several times as quick
                rows.append(row)
            else:
                rows += range(row, row + end - start)
            row += end - start

    def take(self, most: int) -> dict[Sequence, Stretch]:
        """Empties it. Of up to `most` sequences that have their pages, those of the last step among them."""
        held = [(sequence, stretch) for sequence, stretch in self._stretches.items() if sequence.tables]
        self._stretches, self.tokens = {}, [0] * len(self.tokens)
        held.sort(key=lambda item: item[1].rows[-1])
        return dict(held[-most:])
