"""The draws of a step with drafts, and their way to the requests.

Each row draws as plain decoding would at its position. A draw counts only if every draft before it equals the draw
before that draft. The device decides this, so nothing here waits for it but a grammar.
"""

from itertools import accumulate

import numpy as np
from torch import Tensor

from moray.engine.requests import Requests
from moray.engine.sampling.draws import Masks
from moray.engine.sampling.sampler import Sampler, Samples
from moray.engine.speculation.drafter import TokenLists
from moray.engine.speculation.room import DraftedStep
from moray.engine.speculation.verifier import DrawingRows, Verifier
from moray.kernels.sampling.draft_twins import NO_QUOTA
from moray.scheduler.sequence import Sequence


class Verification:
    """Each chunk that samples is a run, with a row for its certain token and one for each draft."""

    def __init__(self, step: DraftedStep, requests: Requests, sampler: Sampler, verifier: Verifier) -> None:
        self.step, self._requests, self._sampler, self._verifier = step, requests, sampler, verifier
        self._chunks = [chunk for chunk in step.chunks if chunk.samples]
        self._counts = [1 + step.counts.get(chunk.sequence, 0) for chunk in self._chunks]
        self._firsts = [0, *accumulate(self._counts)][:-1]
        self._taken = [0] * len(self._chunks)  # by run, the tokens that its sequence has been given
        self.rejected = 0
        """The runs that have ended in a wrong draft."""

    @property
    def partly_read(self) -> bool:
        """For a grammar. Its sequence then no longer stands where a lag would assume."""
        return any(self._taken)

    @property
    def accepted(self) -> dict[Sequence, int]:
        """Of the sequences with drafts, once the step has been `read`."""
        runs = zip(self._chunks, self._counts, self._taken, strict=True)
        return {chunk.sequence: max(taken - 1, 0) for chunk, count, taken in runs if count > 1}

    @property
    def drawn(self) -> TokenLists:
        place = self._sampler.draws.draws_place
        runs = zip(self._chunks, self._firsts, self._counts, strict=True)
        return {one.sequence: list(range(-1 - place - first, -1 - place - first - n, -1)) for one, first, n in runs}

    def draw(self, hidden: Tensor, drafts: TokenLists, quotas: dict[Sequence, int], *, masks_started: bool) -> Samples:
        """A sequence with a quota accepts so many drafts, whatever they are."""
        verifier, chunks = self._verifier, self._chunks
        rows: list[int] = []
        expected, end = [], 0
        for sequence, start, stop, samples in self.step.chunks:
            end += stop - start
            if samples:
                own = drafts.get(sequence, [])
                rows += range(end - 1 - len(own), end)
                expected += [*own, 0]
        lines, refining = self._sampler.draws.pack_runs(chunks, self._counts, verifier.size(len(rows)))
        parts = zip(chunks, self._firsts, self._counts, refining, strict=True)
        runs = [(first, count, quotas.get(one.sequence, NO_QUOTA), *more) for one, first, count, more in parts]
        verifier.begin(hidden, DrawingRows(*(np.array(part, np.int32) for part in (rows, expected, runs))), lines)
        for index in range(max(count - final for _, count, _, final, _, _ in runs)):
            verifier.go_on(self._masks(index, started=masks_started and not index))
        verifier.end()
        for run, chunk in enumerate(chunks):
            chunk.sequence.sample_row = run
        return self._send()

    def read(self, samples: Samples, most: int | None = None) -> None:
        """Gives the sequences their tokens. With `most`, only those with a grammar, and only up to so many."""
        outcome, logprobs = samples.wait()
        accepted = outcome[len(outcome) // 2 :]
        for run, (chunk, first) in enumerate(zip(self._chunks, self._firsts, strict=True)):
            sequence, count = chunk.sequence, accepted[run] + 1
            if most is not None:
                count = min(count, most) if sequence.request.grammar else 0
            for index in range(self._taken[run], count):
                if sequence.done:
                    break
                if not index:
                    sequence.unknown -= 1
                elif sequence.tables:  # a preempted sequence begins again
                    sequence.computed += 1
                self._requests.take(sequence, outcome[first + index], logprobs.get(first + index))
                self._taken[run] += 1
            self.rejected += most is None and count < self._counts[run] and not sequence.done

    def _send(self) -> Samples:
        verifier, draws = self._verifier, self._sampler.draws
        by_row = [chunk for chunk, count in zip(self._chunks, self._counts, strict=True) for _ in range(count)]
        return self._sampler.send(verifier.logits, verifier.outcome, draws.sampled[draws.draws_place :], by_row)

    def _masks(self, index: int, *, started: bool) -> Masks:
        """For each run's row of that index, if its drafts are right so far. A mask needs the tokens before it."""
        sequences = [chunk.sequence for chunk in self._chunks]
        if not index:
            return {self._firsts[run]: mask for run, mask in self._requests.masks(sequences, started=started).items()}

        def waiting(taken: int) -> list[int]:
            runs = (run for run, one in enumerate(sequences) if one.request.grammar and not one.done)
            return [run for run in runs if self._counts[run] > index and self._taken[run] == taken]

        if not waiting(index - 1):
            return {}
        samples = self._send()
        outcome, _ = samples.wait()
        self._sampler.runner.transport.check()  # a lost peer must end the rank, not fail its requests
        self.read(samples, index)
        runs = [run for run in waiting(index) if outcome[len(outcome) // 2 + run] == index]
        masks = self._requests.masks([sequences[run] for run in runs])
        return {self._firsts[runs[at]] + index: mask for at, mask in masks.items()}
