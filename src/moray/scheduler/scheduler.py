"""Continuous batching: chunked prefill, prefix reuse and preemption. fair_queue.py decides the order."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from moray.messages.requests import PAGE_SIZE
from moray.messages.status import Load
from moray.scheduler.demand import SPARE_TOKENS, Demand
from moray.scheduler.fair_queue import FairQueue
from moray.scheduler.pages import ENDLESS, AttentionWindow, PagePool, pages_for
from moray.scheduler.sequence import Chunk, Sequence
from moray.scheduler.states import PROMPT_TAIL, SNAPSHOT_EVERY, SPARE_SLOTS, StateSlots

DISPLACING_SHARE = 0.25
"""A newcomer that needs more of the cache than this takes no pages from others: too much would be computed again."""


@dataclass(slots=True)
class StepDraft:
    """A step while it is being filled."""

    budget: int
    """The tokens that are left."""
    decoding: dict[Sequence, None] = field(default_factory=dict)
    ends: dict[Sequence, int] = field(default_factory=dict)
    """How far each prompt gets. These sequences can no longer be displaced."""
    chunks: list[Chunk] = field(default_factory=list)
    """Of the prompts that reach their end."""
    displaced: set[Sequence] = field(default_factory=set)
    """They sit this step out, since their latest token may not be known yet."""


class Scheduler:
    def __init__(
        self,
        pages: int,
        token_budget: int,
        max_sequences: int,
        *,
        prefix_caching: bool,
        attention_windows: tuple[AttentionWindow, ...] = (AttentionWindow(),),
        global_priority: bool = False,
        state_slots: int = 0,
    ) -> None:
        """Each of `attention_windows` is a KV cache group, with a page table a sequence. All draw on one pool.

        `state_slots` is for a model with recurrent state.
        """
        self.pool = PagePool(pages)
        self.token_budget, self.attention_windows = token_budget, attention_windows
        self.max_sequences = min(max_sequences, token_budget)
        self.states = StateSlots(state_slots, prefix_caching=prefix_caching) if state_slots else None
        if self.states:
            self.max_sequences = min(self.max_sequences, self.states.pool.size - SPARE_SLOTS)
        self.prefix_caching = prefix_caching
        self.waiting: dict[str, Sequence] = {}
        self.running: dict[str, Sequence] = {}  # oldest first
        self.preemptions = 0
        self._demand = Demand(attention_windows, token_budget)
        self._queue = FairQueue(global_priority=global_priority)
        self._parked: dict[Sequence, None] = {}  # they wait for a slot, and keep their pages until those are needed
        self._too_long: dict[str, Sequence] = {}  # for the cache as it is now; they wait for the next `resize`

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the cache can hold."""
        return self._demand.tokens(self.pool.size)

    @property
    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting) + len(self._too_long), 1 - self.pool.free / self.pool.size)

    @property
    def too_long(self) -> list[str]:
        """From any thread: the requests that wait for a larger cache."""
        return list(self._too_long)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        self._queue.add(sequence)

    def remove(self, request_id: str) -> None:
        """Its pages are free at once: a step in flight runs before any that could reuse them."""
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            sequence.done = True
            self._queue.remove(sequence)
            self._release(sequence)
        elif sequence := self._too_long.pop(request_id, None):
            sequence.done = True

    def schedule(self, *, prompts: bool = True) -> list[Chunk]:
        """The next step, without `prompts` only of decodes. At most one earlier step may still owe its tokens."""
        step = StepDraft(self.token_budget)
        if self.states:
            self.states.begin_step()
        under_way = []
        for sequence in list(self.running.values()):
            if sequence.queued:
                under_way.append(sequence)
            elif sequence.computed >= sequence.last:
                continue
            elif sequence.computed < sequence.room or self._make_room(sequence, sequence.computed + 1, step):
                step.decoding[sequence] = None
                step.budget -= 1

        # Small requests get up to half of what is left, so the head of the queue moves on too. If one of them does
        # not fit, the head must not take the room that it waits for.
        if prompts and self._serve(self._queue.overtaker, step, keep=step.budget // 2):
            self._serve(self._queue.head, step)
            self._serve(self._queue.overtaker, step)
        for sequence in under_way:
            if prompts and step.budget and sequence.queued and sequence not in step.displaced:
                self._grant(sequence, step.budget, step)

        decodes = [self._advance(sequence, sequence.computed + 1) for sequence in step.decoding]
        unfinished = [self._advance(sequence, end) for sequence, end in step.ends.items() if sequence.queued]
        return decodes + step.chunks + unfinished

    def rewind(self, chunks: list[Chunk]) -> None:
        """Take back the latest steps, given as all their chunks: they did not run, or ran without a peer."""
        spoiled: set[int | None] = set()
        for sequence, start, end, _ in chunks:
            for index in range(start // PAGE_SIZE, min(end, len(sequence.tokens)) // PAGE_SIZE):
                for table in range(len(self.attention_windows)):
                    spoiled.add(self.pool.retract((table, sequence.key(index))))
                if self.states:
                    self.states.retract(sequence, (index + 1) * PAGE_SIZE)
            sequence.unknown, sequence.computed = 0, min(sequence.computed, start)
            sequence.published = min(sequence.published, start // PAGE_SIZE)
            if sequence.prompt_logprobs:
                sequence.prompt_logprobs.truncate(start)
        stateless = {chunk.sequence for chunk in chunks} if self.states else set()  # they go on from a snapshot
        for sequence in [*self._parked, *reversed(self.running.values())]:
            if sequence in stateless or not self._has_its_cache(sequence, spoiled):
                self._preempt(sequence)
            elif sequence.length - sequence.computed > 1:
                self._queue.put_back(sequence)

    def resize(self, pages: int, *, movable: bool) -> dict[int, int]:
        """With no step in flight: keep to the first `pages` of the cache, as `PagePool.resize` says."""
        step = StepDraft(0)
        for sequence in [] if movable else [*self._parked, *self.running.values()]:
            if any(max(table, default=0) >= pages for table in sequence.tables):
                self._evict(sequence, step)
        while self.pool.size - self.pool.free >= pages:
            victim = next(reversed(self._parked), None) or self._queue.victim(self.running.values())
            assert victim
            self._evict(victim, step)
        moves = self.pool.resize(pages, movable=movable)
        for sequence in [*self._parked, *self.running.values()] if moves else []:
            sequence.tables = [array("i", [moves.get(page, page) for page in table]) for table in sequence.tables]
        while self._too_long:
            self.add(self._too_long.pop(next(iter(self._too_long))))
        return moves

    def _serve(self, choose: Callable[[], Sequence | None], step: StepDraft, keep: int = 0) -> bool:
        """Give all but `keep` of the step's tokens to the sequences that `choose` names. False if one cannot start."""
        # If decodes take the whole budget, a newcomer can still get the token of one that it displaces.
        while (step.budget > keep or not step.ends) and (sequence := choose()):
            if sequence in step.displaced:
                return False
            if not sequence.tables and self._demand.pages(sequence.length) > self.pool.size:
                self._too_long[sequence.request.id] = self.waiting.pop(sequence.request.id)
                self._queue.remove(sequence)
                continue
            if sequence.request.id not in self.running and not self._start(sequence, step):
                return False
            self._grant(sequence, step.budget - keep, step)
        return True

    def _grant(self, sequence: Sequence, tokens: int, step: StepDraft) -> None:
        """Up to this many more tokens of the step go to its prompt."""
        start = step.ends.pop(sequence, sequence.computed)
        end = min(sequence.length, start + tokens)
        if not self._make_room(sequence, end, step):
            return
        step.budget -= end - start
        step.ends[sequence] = end
        if end == sequence.length:  # at once, so that the next sequence can share its pages
            step.chunks.append(self._advance(sequence, end))
            self._queue.dequeue(sequence)

    def _start(self, sequence: Sequence, step: StepDraft) -> bool:
        """Give it a slot and pages, if need be those of sequences that crowd it out."""
        victim = None
        if len(self.running) >= self.max_sequences:
            victim = self._crowding(sequence, step) or self._overtaken(step)
            if victim is None:
                return False
        if not sequence.tables and not (self._free_states(step) and self._take_pages(sequence, step)):
            return False
        if victim and len(self.running) >= self.max_sequences:  # no slot came free with the pages
            self._park(victim)
            self._leave_out(victim, step)
        self._parked.pop(sequence, None)
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        self._queue.start(sequence)
        return True

    def _free_states(self, step: StepDraft) -> bool:
        """Enough for a newcomer. False if this step's snapshots hold them."""
        while self.states and self.states.pool.free < SPARE_SLOTS:
            if not self._parked:
                return False
            self._evict(next(reversed(self._parked)), step)
        return True

    def _take_pages(self, sequence: Sequence, step: StepDraft) -> bool:
        while (missing := self._admit(sequence)) != 0:
            if missing is None:
                return False
            wanted = self.pool.free + missing
            may_displace = wanted <= DISPLACING_SHARE * self.pool.size
            while self.pool.free < wanted:
                victim = next(reversed(self._parked), None)
                if victim is None and may_displace:
                    victim = self._crowding(sequence, step)
                if victim is None:
                    return False
                self._evict(victim, step)
        return True

    def _crowding(self, newcomer: Sequence, step: StepDraft) -> Sequence | None:
        """The sequence that has to give way to it, if any."""
        return self._queue.victim(other for other in self._queue.crowding(newcomer) if other not in step.ends)

    def _overtaken(self, step: StepDraft) -> Sequence | None:
        """The head of the queue, if it holds a slot that its overtaker can have."""
        head = self._queue.yielding_head()
        return head if head and head.request.id in self.running and head not in step.ends else None

    def _has_its_cache(self, sequence: Sequence, spoiled: set[int | None]) -> bool:
        """After a rewind, whether it still holds every page that its next token attends to, and all are sound."""
        for window, pages, dropped in zip(self.attention_windows, sequence.tables, sequence.dropped, strict=True):
            if window.first(sequence.computed) < dropped * PAGE_SIZE:
                return False
            full_pages = pages[: sequence.computed // PAGE_SIZE - dropped]
            if not spoiled.isdisjoint(full_pages):  # it reused a page that another sequence's lost step was to fill
                return False
        return True

    def _admit(self, sequence: Sequence) -> int | None:
        """Give it its cached pages if all its known tokens fit, or else say how many more pages must be free.

        Half a prompt would only be preempted again. None means that it waits for a snapshot that this step writes.
        """
        cached, known = self._cached_pages(sequence) if self.prefix_caching else (0, 0)
        reused = self.states.resumable(sequence, cached) if self.states else cached
        if reused is None:
            return None
        sequence.dropped = [window.first(reused * PAGE_SIZE) // PAGE_SIZE for window in self.attention_windows]
        sequence.tables = [
            array("i", [self.pool.reuse((table, sequence.key(index))) for index in range(dropped, reused)])
            for table, dropped in enumerate(sequence.dropped)
        ]
        wanted = self._demand.pages(sequence.length, reused * PAGE_SIZE)
        missing = wanted - sum(map(len, sequence.tables)) - self.pool.free
        if missing > 0:
            self._release(sequence)
            return missing
        for pages in sequence.tables:
            self.pool.clock.reuse(pages)
        sequence.computed, sequence.published = reused * PAGE_SIZE, reused
        if self.states:
            self.states.admit(sequence, cached)
        else:
            prompt_end = max(sequence.request.prompt_len - PROMPT_TAIL, 0) // PAGE_SIZE
            sequence.landmarks = {pages * PAGE_SIZE for pages in (cached, known, prompt_end)}
        if sequence.queue_seconds is None:  # not after a preemption
            sequence.tokens = list(sequence.tokens)
            sequence.queue_seconds = time.monotonic() - sequence.arrived
            sequence.cached_tokens = min(sequence.computed, sequence.request.prompt_len)
        return 0

    def _cached_pages(self, sequence: Sequence) -> tuple[int, int]:
        """The most leading pages that need not be computed: every table has what the next token would see.

        And then the most that the full groups have, which is where it parts from earlier requests.
        """
        best, gaps = 0, {}  # by window, the end of the last page that is missing
        for index in range(sequence.reusable // PAGE_SIZE):
            key, end = sequence.key(index), (index + 1) * PAGE_SIZE
            for table, window in enumerate(self.attention_windows):
                if not self.pool.holds((table, key)):
                    if window.tokens == ENDLESS:
                        return best, index
                    gaps[window] = end
            if all(gap <= window.first(end) for window, gap in gaps.items()):
                best = index + 1
        return best, sequence.reusable // PAGE_SIZE

    def _make_room(self, sequence: Sequence, end: int, step: StepDraft) -> bool:
        """Free what the windows have passed, and grow to `end` tokens, preempting sequences for that."""
        self._drop_passed_pages(sequence, sequence.computed)
        missing = []
        for table, (window, pages) in enumerate(zip(self.attention_windows, sequence.tables, strict=True)):
            wanted = pages_for(sequence.length if window.tokens == ENDLESS else end)
            missing.append(max(wanted - sequence.dropped[table] - len(pages), 0))
        while sum(missing) > self.pool.free:
            unscheduled = (other for other in self.running.values() if other not in step.ends)
            victim = next(reversed(self._parked), None) or self._queue.victim(unscheduled) or sequence
            self._evict(victim, step)
            if victim is sequence:
                return False
        for pages, count in zip(sequence.tables, missing, strict=True):
            pages.extend([self.pool.allocate() for _ in range(count)])
        # After a long chunk there is much to free, so the next step comes here again.
        sequence.room = pages_for(end) * PAGE_SIZE if end - sequence.computed == 1 else end
        return True

    def _drop_passed_pages(self, sequence: Sequence, position: int) -> None:
        """Those that its windows have left behind at that position."""
        worth_keeping: dict[AttentionWindow, set[int]] = {}
        for table, (window, pages) in enumerate(zip(self.attention_windows, sequence.tables, strict=True)):
            oldest_needed = window.first(max(position - SPARE_TOKENS, 0))
            passed = oldest_needed // PAGE_SIZE - sequence.dropped[table]
            if passed > 0:
                self.pool.release(pages[:passed])
                if window.bulky and self.prefix_caching:
                    if window not in worth_keeping:
                        worth_keeping[window] = _before_landmarks(sequence, window, sequence.dropped[table])
                    kept, numbered = worth_keeping[window], enumerate(pages[:passed], sequence.dropped[table])
                    self.pool.demote([page for index, page in numbered if index not in kept])
                del pages[:passed]
                sequence.dropped[table] += passed

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        start, sequence.computed = sequence.computed, end
        samples = end == sequence.length
        if samples:
            sequence.unknown += 1
        if self.states:
            self.states.advance(sequence, start, end)
        # Even this step may reuse these pages: each layer writes its keys before it attends. Not so a lone row's,
        # which is written while the others attend.
        if self.prefix_caching and (sequence.published + 1) * PAGE_SIZE <= end:
            self._publish(sequence, end if end - start > 1 else start)
        return Chunk(sequence, start, end, samples)

    def _publish(self, sequence: Sequence, written: int) -> None:
        for index in range(sequence.published, min(written, len(sequence.tokens)) // PAGE_SIZE):
            for table, (pages, dropped) in enumerate(zip(sequence.tables, sequence.dropped, strict=True)):
                if index >= dropped:
                    self.pool.publish(pages[index - dropped], (table, sequence.key(index)))
            sequence.published += 1

    def _evict(self, sequence: Sequence, step: StepDraft) -> None:
        """Preempt it for its pages. Those that nobody takes stay in the prefix cache for its return."""
        if self.prefix_caching:
            self._publish(sequence, sequence.computed)
        self._preempt(sequence)
        self._leave_out(sequence, step)

    def _leave_out(self, sequence: Sequence, step: StepDraft) -> None:
        step.displaced.add(sequence)
        if sequence in step.decoding:
            del step.decoding[sequence]
            step.budget += 1

    def _park(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = self.running.pop(sequence.request.id)
        self._queue.stop(sequence)
        self._queue.put_back(sequence)
        self._parked[sequence] = None

    def _preempt(self, sequence: Sequence) -> None:
        if sequence not in self._parked:
            self._park(sequence)
        self._release(sequence)
        self.preemptions += 1
        sequence.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._parked.pop(sequence, None)
        if sequence.tables:  # a prompt's last chunk has left more behind than any later step would
            self._drop_passed_pages(sequence, sequence.published * PAGE_SIZE)
        for pages in sequence.tables:
            self.pool.release(reversed(pages))
        sequence.tables = []
        if self.states:
            self.states.release(sequence)
        sequence.computed = sequence.published = sequence.room = 0


def _before_landmarks(sequence: Sequence, window: AttentionWindow, first: int) -> set[int]:
    """Of its pages from that one on, those that a request would need to go on from one of its landmarks."""
    oldest = first * PAGE_SIZE // SNAPSHOT_EVERY * SNAPSHOT_EVERY
    landmarks = *sequence.landmarks, *range(oldest, sequence.computed + window.tokens, SNAPSHOT_EVERY)
    return {page for end in landmarks for page in range(window.first(end) // PAGE_SIZE, end // PAGE_SIZE)}
