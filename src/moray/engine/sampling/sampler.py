"""From a step's logits to its tokens and logprobs on the host."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.engine.runner.runner import Result, Runner
from moray.engine.runner.uploads import upload
from moray.engine.sampling.draws import Masks
from moray.kernels.sampling import twins
from moray.kernels.sampling.state import MOST_TOP
from moray.messages.requests import LEAST_LOGPROB, Grammar, Logprobs, Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.sequence import Chunk, Sequence

SCORED_ROWS = 256  # prompt rows whose logits exist at once
LastRows = tuple[Tensor, Tensor | None]
"""The logits of each chunk that samples, and its token if a graph has drawn that."""


class Scores(NamedTuple):
    """Logprobs on their way to the host."""

    table: Tensor
    """In each line: the chosen token's logprob, the top logprobs, and equally many tokens."""
    lines: list[int]
    counts: list[int]
    """The lines that are wanted, and how many top logprobs of each."""

    @staticmethod
    def send(table: Tensor, lines: list[int], counts: list[int]) -> "Scores":
        return Scores(table.to("cpu", non_blocking=True, copy=True), lines, counts)

    @staticmethod
    def of_many(logits: Tensor, tokens: Tensor, counts: list[int]) -> "Scores":
        """For more than MOST_TOP."""
        chosen, values, likeliest = twins.score(logits, tokens, max(counts))
        table = torch.cat([chosen[:, None], values, likeliest.float()], 1)
        return Scores.send(table, list(range(len(counts))), counts)

    def entries(self) -> list[Logprobs]:
        table, most = self.table.numpy(), max(self.counts)
        first_id = 1 + table.shape[1] // 2
        logprobs = table[self.lines, : 1 + most]
        logprobs[~np.isfinite(logprobs)] = LEAST_LOGPROB
        ids = table[self.lines, first_id : first_id + most].astype(np.int32)
        return [
            Logprobs(values[0], list(zip(tokens[:count], values[1 : 1 + count], strict=True)))
            for values, tokens, count in zip(logprobs.tolist(), ids.tolist(), self.counts, strict=True)
        ]


@dataclass(frozen=True)
class Samples:
    """One step's tokens on their way to the host."""

    sequences: list[Sequence]
    tokens: Tensor
    scores: list[tuple[list[int], Scores]]  # each with its rows of the step
    arrived: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.arrived is None or self.arrived.query()

    def wait(self) -> tuple[list[int], dict[int, Logprobs]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        logprobs = {row: entry for rows, some in self.scores for row, entry in zip(rows, some.entries(), strict=True)}
        return self.tokens.tolist(), logprobs


class Sampler:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.draws, self.device = runner, runner.draws, runner.device

    def last_rows(self, result: Result, chunks: list[Chunk]) -> LastRows:
        ends = accumulate(chunk.end - chunk.start for chunk in chunks)
        rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
        leading = rows[-1] == len(rows) - 1  # they are the batch's first rows, so a slice will do
        assert leading or result.tokens is None
        drawn = None if result.tokens is None else result.tokens[: len(rows)]
        return self.runner.logits(result, slice(len(rows)) if leading else rows), drawn

    def sample(self, logits: Tensor, tokens: Tensor | None, chunks: list[Chunk], masks: Masks) -> Samples:
        """Does what is left after `last_rows`, and sends the result off."""
        draws = self.draws
        if tokens is None:
            tokens = draws.draw(logits, upload(draws.pack(chunks, len(chunks)), self.device))
        draws.draw_late(logits, tokens, chunks, masks)
        for row, chunk in enumerate(chunks):
            chunk.sequence.sample_row = row
        return self.send(logits, tokens, draws.sampled, chunks)

    def send(self, logits: Tensor, tokens: Tensor, known: Tensor, chunks: list[Chunk]) -> Samples:
        """The latest draws, with their logprobs. `known` has a token of the vocabulary even where a draw failed."""
        sequences = [chunk.sequence for chunk in chunks]
        few: dict[int, int] = {}
        many: dict[int, int] = {}
        for row, sequence in enumerate(sequences):
            if (count := sequence.request.params.logprobs) is not None:
                (few if count <= MOST_TOP else many)[row] = count
        scores = []
        if few:
            scores.append((list(few), Scores.send(self.draws.scores[: len(chunks)], list(few), list(few.values()))))
        if many:
            rows = upload(np.array(list(many)), self.device)
            scores.append((list(many), Scores.of_many(logits[rows], known[rows], list(many.values()))))
        return Samples(sequences, tokens.to("cpu", non_blocking=True), scores, self._mark())

    def score_prompts(self, result: Result, chunks: list[Chunk]) -> None:
        """Extend the prompt logprobs of the sequences that want them. This waits for the device."""
        first = 0
        for sequence, start, end, _ in chunks:
            scores, count = sequence.prompt_logprobs, sequence.request.params.prompt_logprobs or 0
            stop = min(end, sequence.request.prompt_len - 1)
            while scores is not None and len(scores) < stop:
                at = len(scores)  # the first position whose next token has no logprob yet
                following = sequence.tokens[at + 1 : min(at + SCORED_ROWS, stop) + 1]
                row = first + at - start
                found = self._score(self.runner.logits(result, slice(row, row + len(following))), following, count)
                if arrived := self._mark():
                    arrived.synchronize()
                scores.extend(found.entries())
            first += end - start

    def warm_up(self, logits: Tensor) -> None:
        """Runs the costliest settings on a full batch."""
        for count in (1, MOST_TOP + 1):
            self._score(logits, [0] * len(logits), count)
        params = SamplingParams(top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=MOST_TOP + 1)
        request = Request("", [0], 1, 1, 0, frozenset(), params, Grammar("", ""), bad_words=((0, 0),))
        chunks = [Chunk(Sequence(request), 0, 1, True) for _ in range(self.draws.sequences)]
        mask = np.full(-(-logits.shape[1] // 32), -1, np.int32)
        self.sample(logits[: len(chunks)], None, chunks, dict.fromkeys(range(len(chunks)), mask)).wait()

    def _score(self, logits: Tensor, tokens: list[int], count: int) -> Scores:
        sent, counts = upload(np.array(tokens, np.int32), self.device), [count] * len(tokens)
        if count > MOST_TOP:
            return Scores.of_many(logits, sent, counts)
        return Scores.send(self.draws.score(logits, sent, count), list(range(len(tokens))), counts)

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
