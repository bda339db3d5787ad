"""Room for drafts in a step that has been scheduled. They take only what is left over, and displace nothing.

The scheduler counts a sequence's one certain row. Each draft that is accepted later adds one to `computed`. The keys of
the others lie beyond that, and are overwritten.
"""

from collections.abc import Callable

from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import pages_for
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk, Sequence
from moray.scheduler.states import STEP_SNAPSHOTS


class DraftRoom:
    def __init__(self, scheduler: Scheduler, step_drafts: int) -> None:
        self._scheduler, self._step_drafts = scheduler, step_drafts
        self.widened: list[Chunk] = []
        """The chunks that have drafts, the widest first, until `settle`."""
        self._borrowed: dict[Sequence, dict[int, int]] = {}  # by position, slots for the state before each draft

    def widen(self, chunks: list[Chunk], depth: int, offer: Callable[[Chunk, int], int]) -> list[Chunk]:
        """The same step, with up to `depth` drafts after each decode."""
        scheduler = self._scheduler
        left = min(scheduler.token_budget - sum(chunk.end - chunk.start for chunk in chunks), self._step_drafts)
        if scheduler.states:
            stored = sum(start < at < end for sequence, start, end, _ in chunks for at in sequence.snapshots)
            left = min(left, STEP_SNAPSHOTS - stored, scheduler.states.pool.free)
        step = []
        for chunk in chunks:
            most = min(depth, left, self._limit(chunk) - chunk.end) if is_decode(chunk) else 0
            if most > 0 and (count := offer(chunk, most)):
                chunk = self._extend(chunk, count)
                left -= chunk.end - chunk.start - 1
            step.append(chunk)
        self.widened.sort(key=lambda chunk: chunk.start - chunk.end)
        return step

    def settle(self) -> None:
        """Once the accepted drafts are counted, or the step is given up: each sequence keeps the right state."""
        for sequence, slots in self._borrowed.items():
            assert self._scheduler.states
            if not sequence.done:
                for position in slots:
                    del sequence.snapshots[position]
                if (position := sequence.computed) in slots:
                    sequence.state, slots[position] = slots[position], sequence.state
            self._scheduler.states.pool.release(slots.values())
        self.widened, self._borrowed = [], {}

    def _limit(self, chunk: Chunk) -> int:
        """The prefix cache gets a state only from a step that starts at a page's start, so none may skip one."""
        if self._scheduler.states and self._scheduler.prefix_caching:
            return min(chunk.sequence.last, pages_for(chunk.end) * PAGE_SIZE)
        return chunk.sequence.last

    def _extend(self, chunk: Chunk, count: int) -> Chunk:
        sequence, pool, end = chunk.sequence, self._scheduler.pool, chunk.end + count
        held = [dropped + len(pages) for pages, dropped in zip(sequence.tables, sequence.dropped, strict=True)]
        if sum(max(pages_for(end) - pages, 0) for pages in held) > pool.free:
            end = min(held) * PAGE_SIZE
        if end == chunk.end:
            return chunk
        for pages, have in zip(sequence.tables, held, strict=True):
            pages.extend([pool.allocate() for _ in range(have, pages_for(end))])
        if states := self._scheduler.states:
            slots = self._borrowed[sequence] = {position: states.pool.allocate() for position in range(chunk.end, end)}
            sequence.snapshots |= slots
        self.widened.append(chunk._replace(end=end))
        return self.widened[-1]


def is_decode(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1
