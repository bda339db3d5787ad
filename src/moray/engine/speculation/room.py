"""Room for drafts in a step that has been scheduled. They take only what is left over, and displace nothing.

The scheduler counts a sequence's one certain row. Each draft that is accepted later adds one to `computed`. The keys of
the others lie beyond that, and are overwritten.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from moray.engine.runner.lags import Lag, Lags
from moray.engine.speculation.drafter import TokenLists
from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import pages_for
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk, Sequence
from moray.scheduler.states import SPARE_SLOTS, STEP_SNAPSHOTS


@dataclass
class DraftedStep:
    chunks: list[Chunk]
    counts: dict[Sequence, int] = field(default_factory=dict)
    """Of the sequences that have drafts."""
    asked: int = 0
    """The sequences that had room for some, whether or not the drafter had any."""
    slots: dict[Sequence, list[int]] = field(default_factory=dict)
    """With recurrent state: for the state before each draft."""
    launched: bool = False

    @property
    def widened(self) -> list[Chunk]:
        """The chunks that have drafts."""
        return [chunk for chunk in self.chunks if chunk.sequence in self.counts] if self.counts else []

    @contextmanager
    def in_place(self, widened: list[Chunk], drafts: TokenLists) -> Iterator[None]:
        """While the step's inputs are packed, the drafts stand at the ends of their sequences."""
        before = [(len(chunk.sequence.tokens), chunk.sequence.snapshots) for chunk in widened]
        for sequence, start, _, _ in widened:
            sequence.tokens += [-1 - sequence.sample_row] * (len(sequence.tokens) == start) + drafts[sequence]
            if self.slots:
                sequence.snapshots = sequence.snapshots | dict(enumerate(self.slots[sequence], start + 1))
        try:
            yield
        finally:
            for chunk, (length, snapshots) in zip(widened, before, strict=True):
                del chunk.sequence.tokens[length:]
                chunk.sequence.snapshots = snapshots

    def move(self, accepted: Mapping[Sequence, int]) -> None:
        """The step before has accepted so many drafts."""
        for index, (sequence, start, end, samples) in enumerate(self.chunks):
            if count := accepted.get(sequence):
                self.chunks[index] = Chunk(sequence, start + count, end + count, samples)


class DraftRoom:
    def __init__(self, scheduler: Scheduler, step_drafts: int) -> None:
        self._scheduler, self._step_drafts = scheduler, step_drafts

    def widen(self, step: DraftedStep, depth: int, offer: Callable[[Chunk, int, int], int], lags: Lags) -> None:
        """Up to `depth` drafts after each decode. They must fit however many of the earlier ones are accepted."""
        scheduler, chunks = self._scheduler, step.chunks
        left = min(scheduler.token_budget - sum(chunk.end - chunk.start for chunk in chunks), self._step_drafts)
        if scheduler.states:
            stored = sum(start < at < end for sequence, start, end, _ in chunks for at in sequence.snapshots)
            left = min(left, STEP_SNAPSHOTS - stored, scheduler.states.pool.free - SPARE_SLOTS)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            lag = lags[sequence].drafts if sequence in lags else 0
            most = min(depth, left, sequence.last - chunk.end - lag) if is_decode(chunk) else 0
            step.asked += most > 0
            offered = offer(chunk, most, lag) if most > 0 else 0
            if offered and (count := self._reserve(sequence, chunk.end + lag, offered)):
                chunks[index], step.counts[sequence] = chunk._replace(end=chunk.end + count), count
                if scheduler.states:
                    step.slots[sequence] = [scheduler.states.pool.allocate() for _ in range(count)]
                left -= count

    def hold(self, step: DraftedStep) -> Lags:
        """Once its draws are queued: what the next step must allow for, until `settle`."""
        lags, states = {}, self._scheduler.states
        for place, (sequence, start, end, _) in enumerate(chunk for chunk in step.chunks if chunk.samples):
            if sequence in step.counts and not sequence.done:
                slots = step.slots.get(sequence, [])
                lags[sequence] = Lag(place, step.counts[sequence], start + 1, [*slots, sequence.state])
                if not states:
                    continue
                sequence.snapshots[start + 1] = slots[0]  # or the scheduler would take its own slot for that state
                if self._scheduler.prefix_caching and end % PAGE_SIZE == 0 and states.pool.free > SPARE_SLOTS:
                    slots.append(sequence.state)  # it may become a snapshot, so the next step must write another
                    sequence.state = states.pool.allocate()
        return lags

    def settle(
        self, step: DraftedStep, lags: Lags, accepted: Mapping[Sequence, int], later: DraftedStep | None
    ) -> None:
        """Each sequence keeps the state from before its first wrong draft, unless a `later` step has read that."""
        states = self._scheduler.states
        if not states:
            return
        gone_on = {chunk.sequence for chunk in later.chunks} if later and later.launched else set()
        for sequence, slots in step.slots.items():
            if not sequence.tables:  # it has ended, or was preempted
                continue
            start, count = lags[sequence].start, accepted[sequence]
            del sequence.snapshots[start]
            intact = min(count + 1, len(slots))
            if count < len(slots) and sequence not in gone_on:
                sequence.state, slots[count] = slots[count], sequence.state
                intact = count
            if self._scheduler.prefix_caching and (index := -start % PAGE_SIZE) < intact:
                states.keep(sequence, start + index, slots[index])
        self.release(step)

    def release(self, step: DraftedStep) -> None:
        if states := self._scheduler.states:
            states.pool.release(slot for slots in step.slots.values() for slot in slots)

    def _reserve(self, sequence: Sequence, end: int, count: int) -> int:
        """Pages for up to so many drafts from `end` on, and for the next step's row after them."""
        pool = self._scheduler.pool
        held = [dropped + len(pages) for pages, dropped in zip(sequence.tables, sequence.dropped, strict=True)]
        wanted = pages_for(end + count + 1)
        if sum(max(wanted - pages, 0) for pages in held) > pool.free:
            return max(min(held) * PAGE_SIZE - end - 1, 0)
        for pages, have in zip(sequence.tables, held, strict=True):
            pages.extend([pool.allocate() for _ in range(have, wanted)])
        return count


def is_decode(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1
