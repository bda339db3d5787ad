"""Continuous batching: chunked prefill, prefix reuse and preemption, first come first served."""

import time
from collections import OrderedDict

from moray.messages.requests import PAGE_SIZE
from moray.messages.status import Load
from moray.scheduler.pages import PagePool
from moray.scheduler.sequence import Chunk, Sequence


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Scheduler:
    def __init__(self, pages: int, token_budget: int, max_sequences: int, *, prefix_caching: bool) -> None:
        self.pool = PagePool(pages)
        self.token_budget = token_budget
        self.max_sequences = min(max_sequences, token_budget)
        self.prefix_caching = prefix_caching
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.running: dict[str, Sequence] = {}  # oldest first
        self.preemptions = 0

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the cache can hold."""
        return self.pool.size * PAGE_SIZE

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
            if not budget or sequence.request.id not in self.running:
                break
            if sequence.computed >= sequence.last:
                continue
            end = min(sequence.length, sequence.computed + budget)
            if end <= len(sequence.pages) * PAGE_SIZE or self._make_room(sequence, end):
                budget -= end - sequence.computed
                chunks.append(self._advance(sequence, end))
        while self.waiting and budget and len(self.running) < self.max_sequences and self.preemptions == preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            end = min(sequence.length, sequence.computed + budget)
            budget -= end - sequence.computed
            chunks.append(self._advance(sequence, end))
        return chunks

    def rewind(self, chunks: list[Chunk]) -> None:
        """Take back the latest steps, given as all their chunks: they did not run, or ran without a peer."""
        spoiled = set()
        for sequence, start, end, _ in chunks:
            written = range(start // PAGE_SIZE, min(end, len(sequence.tokens)) // PAGE_SIZE)
            spoiled |= {self.pool.retract(sequence.key(index)) for index in written}
            sequence.unknown, sequence.computed = 0, min(sequence.computed, start)
            sequence.published = min(sequence.published, start // PAGE_SIZE)
            if sequence.prompt_logprobs:
                del sequence.prompt_logprobs[start:]
        for sequence in reversed(list(self.running.values())):
            if not spoiled.isdisjoint(sequence.pages[: pages_for(sequence.computed)]):  # it reused such a page
                self._preempt(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        """Start a sequence if all its known tokens fit: half a prompt would only be preempted again."""
        for index in range(sequence.reusable // PAGE_SIZE if self.prefix_caching else 0):
            if (page := self.pool.reuse(sequence.key(index))) is None:
                break
            sequence.pages.append(page)
        reused = len(sequence.pages)
        missing = pages_for(sequence.length) - reused
        if missing > self.pool.free:
            self._release(sequence)
            return False
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))
        sequence.computed, sequence.published = reused * PAGE_SIZE, reused
        if sequence.queue_seconds is None:  # not after a preemption
            sequence.queue_seconds = time.monotonic() - sequence.arrived
            sequence.cached_tokens = min(sequence.computed, sequence.request.prompt_len)
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        return True

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Grow to `end` tokens, preempting the newest sequences, this one last of all."""
        missing = pages_for(end) - len(sequence.pages)
        while missing > self.pool.free:
            victim = next(reversed(self.running.values()))
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))
        return True

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, end, end == sequence.length)
        sequence.computed = end
        sequence.unknown += chunk.samples
        # Even this step may reuse these pages: each layer writes all its keys before it attends.
        while self.prefix_caching and (sequence.published + 1) * PAGE_SIZE <= min(end, len(sequence.tokens)):
            self.pool.publish(sequence.pages[sequence.published], sequence.key(sequence.published))
            sequence.published += 1
        return chunk

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting[sequence.request.id] = self.running.pop(sequence.request.id)
        self.waiting.move_to_end(sequence.request.id, last=False)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.pages))
        del sequence.pages[:]
        sequence.computed = sequence.published = 0
