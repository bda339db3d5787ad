"""A request's state on its rank."""

import time
from array import array
from typing import NamedTuple

from moray.messages.logprobs import PackedLogprobs
from moray.messages.requests import PAGE_SIZE, Request
from moray.scheduler.pages import page_hash


class Sequence:
    """The counts include steps that are scheduled but have not finished, so scheduling can run ahead."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.tokens
        """Copied when it first runs, so that the waiting choices of a prompt share one list."""
        self.tables: list[array[int]] = []
        """While it runs, the pages for each KV cache group."""
        self.dropped: list[int] = []
        """For each table, the leading pages that it lacks because its window has passed them."""
        self.room = 0
        """Up to this many tokens, the tables need no change."""
        self.computed = 0
        """Leading tokens whose keys and values have been computed."""
        self.published = 0
        """Leading pages that have been offered to the prefix cache."""
        self.state = 0
        """While it runs in a model with recurrent state, its slot for that."""
        self.snapshots: dict[int, int] = {}
        """By position, the slots of those that its latest chunk starts from or writes."""
        self.landmarks: set[int] = set()
        """Positions from which another request is likely to go on."""
        self.latest_snapshot = 0
        """The position of the one that its next replaces."""
        self.last = request.prompt_len + max(request.max_tokens, 1) - 1
        """The value of `computed` at which the final token is sampled."""
        self.unknown = 0
        """Sampled tokens that are not in `tokens` yet."""
        self.sample_row = -1
        """Where the newest of those lies among its step's samples."""
        self.cached_tokens = 0
        self.preemptions = 0
        """Since its last output."""
        self.arrived = time.monotonic()
        self.queue_seconds: float | None = None
        scoring = request.params.prompt_logprobs is not None and len(self.tokens) == request.prompt_len
        self.prompt_logprobs = PackedLogprobs() if scoring else None
        """Filled as the prompt is computed, and handed over with the first output."""
        self.queued = False
        """It waits, or has some of its prompt to go."""
        self.done = False
        self._keys: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the prefix cache: those whose logits nobody needs."""
        return len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)

    def state_at(self, position: int) -> int:
        """The slot for its state after so many tokens, in its latest chunk. Before the first stands the null slot."""
        return self.snapshots.get(position, self.state) if position else 0

    def key(self, page: int) -> bytes:
        """The hash of that page, which must be full."""
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_SIZE
            previous = self._keys[-1] if self._keys else self.request.salt
            self._keys.append(page_hash(previous, self.tokens[start : start + PAGE_SIZE]))
        return self._keys[page]


class Chunk(NamedTuple):
    """The tokens `[start, end)` of one sequence in one step."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether the chunk reaches the sequence's end, so that its last row yields a token."""
