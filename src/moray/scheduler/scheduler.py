"""Continuous batching: chunked prefill, prefix reuse and preemption, first come first served."""

import time
from array import array
from collections import OrderedDict

from moray.messages.requests import PAGE_SIZE
from moray.messages.status import Load
from moray.scheduler.demand import SPARE_TOKENS, Demand
from moray.scheduler.pages import ENDLESS, AttentionWindow, PagePool, pages_for
from moray.scheduler.sequence import Chunk, Sequence


class Scheduler:
    def __init__(
        self,
        pages: int,
        token_budget: int,
        max_sequences: int,
        *,
        prefix_caching: bool,
        attention_windows: tuple[AttentionWindow, ...] = (AttentionWindow(),),
    ) -> None:
        """Each of `attention_windows` is a KV cache group, with a page table a sequence. All draw on one pool."""
        self.pool = PagePool(pages)
        self.token_budget, self.attention_windows = token_budget, attention_windows
        self.max_sequences = min(max_sequences, token_budget)
        self.prefix_caching = prefix_caching
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.running: dict[str, Sequence] = {}  # oldest first
        self.preemptions = 0
        self._demand = Demand(attention_windows, token_budget)

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the cache can hold."""
        return self._demand.tokens(self.pool.size)

    @property
    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting), 1 - self.pool.free / self.pool.size)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: str) -> None:
        """Its pages are free at once: a step in flight runs before any that could reuse them."""
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            sequence.done = True
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. At most one earlier step may still owe its tokens."""
        chunks: list[Chunk] = []
        budget, preemptions = self.token_budget, self.preemptions
        for sequence in list(self.running.values()):
            if not budget or not sequence.tables:  # it and all after it have just been preempted
                break
            if sequence.computed >= sequence.last:
                continue
            end = min(sequence.length, sequence.computed + budget)
            if end <= sequence.room or self._make_room(sequence, end):
                budget -= end - sequence.computed
                chunks.append(self._advance(sequence, end))
        while self.waiting and budget and len(self.running) < self.max_sequences and self.preemptions == preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            end = min(sequence.length, sequence.computed + budget)
            self._make_room(sequence, end)
            budget -= end - sequence.computed
            chunks.append(self._advance(sequence, end))
        return chunks

    def rewind(self, chunks: list[Chunk]) -> None:
        """Take back the latest steps, given as all their chunks: they did not run, or ran without a peer."""
        spoiled: set[int | None] = set()
        for sequence, start, end, _ in chunks:
            for index in range(start // PAGE_SIZE, min(end, len(sequence.tokens)) // PAGE_SIZE):
                for table in range(len(self.attention_windows)):
                    spoiled.add(self.pool.retract((table, sequence.key(index))))
            sequence.unknown, sequence.computed = 0, min(sequence.computed, start)
            sequence.published = min(sequence.published, start // PAGE_SIZE)
            if sequence.prompt_logprobs:
                del sequence.prompt_logprobs[start:]
        for sequence in reversed(list(self.running.values())):
            if not self._has_its_cache(sequence, spoiled):
                self._preempt(sequence)

    def _has_its_cache(self, sequence: Sequence, spoiled: set[int | None]) -> bool:
        """After a rewind, whether it still holds every page that its next token attends to, and all are sound."""
        for window, pages, dropped in zip(self.attention_windows, sequence.tables, sequence.dropped, strict=True):
            if window.first(sequence.computed) < dropped * PAGE_SIZE:
                return False
            full_pages = pages[: sequence.computed // PAGE_SIZE - dropped]
            if not spoiled.isdisjoint(full_pages):  # it reused a page that another sequence's lost step was to fill
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        """Start a sequence if all its known tokens fit: half a prompt would only be preempted again."""
        reused = self._cached_pages(sequence) if self.prefix_caching else 0
        sequence.dropped = [window.first(reused * PAGE_SIZE) // PAGE_SIZE for window in self.attention_windows]
        sequence.tables = [
            array("i", [self.pool.reuse((table, sequence.key(index))) for index in range(dropped, reused)])
            for table, dropped in enumerate(sequence.dropped)
        ]
        if self._demand.pages(sequence.length) - sum(map(len, sequence.tables)) > self.pool.free:
            self._release(sequence)
            return False
        sequence.computed, sequence.published = reused * PAGE_SIZE, reused
        if sequence.queue_seconds is None:  # not after a preemption
            sequence.queue_seconds = time.monotonic() - sequence.arrived
            sequence.cached_tokens = min(sequence.computed, sequence.request.prompt_len)
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        return True

    def _cached_pages(self, sequence: Sequence) -> int:
        """The most leading pages that need not be computed: every table has what the next token would see."""
        best, gaps = 0, {}  # by window, the end of the last page that is missing
        for index in range(sequence.reusable // PAGE_SIZE):
            key, end = sequence.key(index), (index + 1) * PAGE_SIZE
            for table, window in enumerate(self.attention_windows):
                if not self.pool.holds((table, key)):
                    if window.tokens == ENDLESS:
                        return best
                    gaps[window] = end
            if all(gap <= window.first(end) for window, gap in gaps.items()):
                best = index + 1
        return best

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Free what the windows have passed, and grow to `end` tokens, preempting the newest sequences for that."""
        missing = []
        for table, (window, pages) in enumerate(zip(self.attention_windows, sequence.tables, strict=True)):
            oldest_needed = window.first(max(sequence.computed - SPARE_TOKENS, 0))
            passed = oldest_needed // PAGE_SIZE - sequence.dropped[table]
            if passed > 0:
                self.pool.release(pages[:passed])
                del pages[:passed]
                sequence.dropped[table] += passed
            wanted = pages_for(sequence.length if window.tokens == ENDLESS else end)
            missing.append(max(wanted - sequence.dropped[table] - len(pages), 0))
        while sum(missing) > self.pool.free:
            victim = next(reversed(self.running.values()))
            if self.prefix_caching:
                self._publish(victim, victim.computed)
            self._preempt(victim)
            if victim is sequence:
                return False
        for pages, count in zip(sequence.tables, missing, strict=True):
            pages.extend([self.pool.allocate() for _ in range(count)])
        # After a long chunk there is much to free, so the next step comes here again.
        sequence.room = pages_for(end) * PAGE_SIZE if end - sequence.computed == 1 else end
        return True

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        start, sequence.computed = sequence.computed, end
        samples = end == sequence.length
        if samples:
            sequence.unknown += 1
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

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting[sequence.request.id] = self.running.pop(sequence.request.id)
        self.waiting.move_to_end(sequence.request.id, last=False)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        for pages in sequence.tables:
            self.pool.release(reversed(pages))
        sequence.tables = []
        sequence.computed = sequence.published = sequence.room = 0
