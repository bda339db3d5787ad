"""The draws of a step with drafts.

Round j draws at each sequence's j-th draft, as plain decoding would at that position. The draw counts only if every
draft so far equals the draw before it. The device knows which do, so the rounds are queued one behind another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.engine.requests import Requests
from moray.engine.runner.inputs import upload
from moray.engine.sampling.draws import Masks
from moray.engine.sampling.sampler import Sampler, Samples
from moray.engine.speculation.drafter import TokenLists
from moray.kernels.ops import known_tokens
from moray.scheduler.sequence import Chunk, Sequence

REJECTED = -3
"""In place of a draw that does not count."""
NO_QUOTA = -1


class Acceptance(NamedTuple):
    accepted: list[int]
    """By round."""
    rejected: int


@contextmanager
def drafts_in_place(chunks: list[Chunk], drafts: TokenLists) -> Iterator[None]:
    """While a step's inputs are packed, the drafts stand at the ends of their sequences."""
    lengths = [len(chunk.sequence.tokens) for chunk in chunks]
    for (sequence, start, _, _), length in zip(chunks, lengths, strict=True):
        sequence.tokens += [-1 - sequence.sample_row] * (length == start) + drafts[sequence]
    try:
        yield
    finally:
        for chunk, length in zip(chunks, lengths, strict=True):
            del chunk.sequence.tokens[length:]


class Verification:
    def __init__(self, chunks: list[Chunk], widened: list[Chunk], drafts: TokenLists, requests: Requests) -> None:
        """`widened` are those of the step's chunks that have drafts, the widest first."""
        self._drafts, self._requests = drafts, requests
        self.first = [_row(chunk, 0) if chunk.sequence in drafts else chunk for chunk in chunks if chunk.samples]
        """Round 0, which is the step without its drafts."""
        self._rounds = [
            [_row(chunk, index) for chunk in widened if chunk.start + index < chunk.end]
            for index in range(1, widened[0].end - widened[0].start)
        ]
        ends = accumulate(chunk.end - chunk.start for chunk in chunks)
        offsets = {chunk.sequence: end - chunk.end for chunk, end in zip(chunks, ends, strict=True)}
        self.rows = [offsets[row.sequence] + row.end - 1 for some in [self.first, *self._rounds] for row in some]
        """Of the step, for all rounds in turn."""
        self._unread: list[Samples] = []
        self._accepted: list[int] = []
        self._rejected = 0
        self._running = {chunk.sequence for chunk in widened}

    def draw(
        self, sampler: Sampler, logits: Tensor, place: int, collect: Callable[[], None], quotas: list[int] | None
    ) -> TokenLists:
        """The rounds after the first, whose tokens go to `sampled` from `place` on. `logits` are those of `rows`.

        A grammar's mask needs the token before, so then each round waits for `collect`, which must end in `read`.
        With `quotas`, each sequence accepts so many drafts, whatever they are.
        """
        sampled, device = sampler.draws.sampled, sampler.device
        flat = [self._drafts[row.sequence][index] for index, some in enumerate(self._rounds) for row in some]
        drafts = known_tokens(upload(np.array(flat, np.int32), device), sampled)
        previous = sampled[upload(np.array([row.sequence.sample_row for row in self._rounds[0]]), device)]
        drawn: dict[Sequence, list[int]] = {row.sequence: [] for row in self._rounds[0]}
        done = 0
        for index, rows in enumerate(self._rounds):
            count = len(rows)
            counts = previous[:count] == drafts[done : done + count]
            if quotas is not None:
                own_quotas = upload(np.array(quotas[:count]), device)
                counts = torch.where(own_quotas == NO_QUOTA, counts, own_quotas > index)
            own = logits[len(self.first) + done :][:count]
            tokens = sampler.draws.draw_again(own, rows, counts, self._masks(rows, collect))
            known = torch.clamp(tokens, min=0, out=sampled[place + done :][:count])
            previous = torch.where(counts, tokens, REJECTED)
            self._unread.append(sampler.send(own, previous, known, rows))
            for at, row in enumerate(rows, place + done):
                drawn[row.sequence].append(-1 - at)
            done += count
        return drawn

    def read(self) -> None:
        """After round 0's tokens: gives those of the rounds that are under way to their sequences."""
        for samples in self._unread:
            tokens, logprobs = samples.wait()
            self._accepted.append(0)
            for row, (sequence, token) in enumerate(zip(samples.sequences, tokens, strict=True)):
                if sequence.done or sequence not in self._running:
                    continue
                if token == REJECTED:
                    self._running.remove(sequence)
                    self._rejected += 1
                else:
                    sequence.computed += 1
                    self._accepted[-1] += 1
                    self._requests.take(sequence, token, logprobs.get(row))
        self._unread.clear()

    @property
    def outcome(self) -> Acceptance | None:
        """Once every round has been read."""
        return Acceptance(self._accepted, self._rejected) if len(self._accepted) == len(self._rounds) else None

    def _masks(self, rows: list[Chunk], collect: Callable[[], None]) -> Masks:
        """At a wrong draft this is the next step's mask, early. So no grammar goes where plain decoding would not."""

        def wanting() -> list[int]:
            sequences = enumerate(row.sequence for row in rows)
            return [at for at, one in sequences if one.request.grammar and one in self._running and not one.done]

        if not wanting():
            return {}
        collect()
        places = wanting()
        masks = self._requests.masks([rows[at].sequence for at in places])
        return {places[index]: mask for index, mask in masks.items()}


def _row(chunk: Chunk, index: int) -> Chunk:
    return Chunk(chunk.sequence, chunk.start + index, chunk.start + index + 1, True)
