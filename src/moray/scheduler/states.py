"""Slots for recurrent state: one for each running sequence, and the rest for snapshots in the prefix cache.

A state cannot be rewound, so a prefix is reusable only where a snapshot was taken. None costs a copy. Within a chunk
the kernels store one in passing; at a chunk's start the sequence leaves its slot behind, and moves on to another.
"""

from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import Key, PagePool
from moray.scheduler.sequence import Sequence

SPARE_SLOTS = 2
"""What a newcomer needs while all others run: its own slot, and the snapshot that it starts from."""
SNAPSHOT_EVERY = 4096
"""Tokens, whose pages weigh about as much as a state."""
PROMPT_TAIL = 8
"""A prompt's snapshot lies this far from its end or more: a later turn may drop the `<think>` that it ends in."""
BRANCH_PAGES = 2
"""A sequence that finds this many cached pages beyond its snapshot leaves one after them, for the next that does."""
STEP_SNAPSHOTS = 64
"""The most within the chunks of one step, since a CUDA graph's lists have fixed lengths."""


def _name(sequence: Sequence, position: int) -> Key:
    return 0, sequence.key(position // PAGE_SIZE - 1)


class StateSlots:
    def __init__(self, slots: int, *, prefix_caching: bool) -> None:
        """`slots` includes the null slot, which a pool never hands out."""
        self.pool, self._prefix_caching = PagePool(slots), prefix_caching
        self._in_use: list[int] = []  # snapshots that this step reads or writes, so that nothing else writes them
        self._unwritten: set[Key] = set()  # those that it writes, so that nothing reads them

    def begin_step(self) -> None:
        self.pool.release(self._in_use)
        self._in_use.clear()
        self._unwritten.clear()

    def resumable(self, sequence: Sequence, pages: int) -> int | None:
        """The most of these leading pages that end in a snapshot. None if that one is ready only after this step."""
        for count in range(pages, 0, -1):
            if self.pool.holds(name := _name(sequence, count * PAGE_SIZE)):
                return None if name in self._unwritten else count
        return 0

    def admit(self, sequence: Sequence, cached_pages: int) -> None:
        """It starts at `sequence.computed` in this step. `SPARE_SLOTS` must be free."""
        start, branch = sequence.computed, cached_pages * PAGE_SIZE
        if start:
            self._in_use.append(self.pool.reuse(_name(sequence, start)))
            sequence.snapshots = {start: self._in_use[-1]}
        sequence.state = self.pool.allocate()
        sequence.landmarks = {(sequence.request.prompt_len - PROMPT_TAIL) // PAGE_SIZE * PAGE_SIZE}
        if branch - start >= BRANCH_PAGES * PAGE_SIZE:
            sequence.landmarks.add(branch)

    def advance(self, sequence: Sequence, start: int, end: int) -> None:
        """Choose the snapshots of this chunk."""
        if not self._prefix_caching:
            return
        if start not in sequence.snapshots:
            sequence.snapshots = {}
            if start and start % PAGE_SIZE == 0:
                self._leave_behind(sequence, start)
        if end - start > 1:
            for position in sorted({*sequence.landmarks, *range(0, end, SNAPSHOT_EVERY)}, reverse=True):
                if start < position < end:
                    self._store_in_passing(sequence, position)

    def release(self, sequence: Sequence) -> None:
        if sequence.state:
            self.pool.release([sequence.state])
        sequence.state, sequence.snapshots, sequence.latest_snapshot = 0, {}, 0

    def retract(self, sequence: Sequence, position: int) -> None:
        self.pool.retract(_name(sequence, position))

    def keep(self, sequence: Sequence, position: int, slot: int) -> bool:
        """Makes a snapshot of a slot with its state at a page's start, unless there is one.

        Nobody knows where a reply will end, so each page's snapshot replaces that of the page before.
        """
        name = _name(sequence, position)
        if self.pool.holds(name):
            return False
        if sequence.latest_snapshot:
            self.retract(sequence, sequence.latest_snapshot)
        lasts = position in sequence.landmarks or position % SNAPSHOT_EVERY == 0
        sequence.latest_snapshot = 0 if lasts else position
        self.pool.publish(slot, name)
        return True

    def _leave_behind(self, sequence: Sequence, position: int) -> None:
        if not self.keep(sequence, position, sequence.state):
            return
        if not self.pool.free:  # it has no other slot to move on to
            self.retract(sequence, position)
            return
        self._in_use.append(sequence.state)
        sequence.snapshots[position], sequence.state = sequence.state, self.pool.allocate()

    def _store_in_passing(self, sequence: Sequence, position: int) -> None:
        name = _name(sequence, position)
        if self.pool.free and not self.pool.holds(name) and len(self._unwritten) < STEP_SNAPSHOTS:
            slot = sequence.snapshots[position] = self.pool.allocate()
            self.pool.publish(slot, name)
            self._in_use.append(slot)
            self._unwritten.add(name)
