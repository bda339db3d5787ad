"""Batched sampling and logprobs. A draw depends on the request's seed and the token's position alone."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.engine.runner.inputs import upload
from moray.engine.runner.runner import Result, Runner
from moray.engine.sampling import filters
from moray.messages.requests import LEAST_LOGPROB, Logprobs, Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.sequence import Chunk, Sequence

SCORED_ROWS = 256  # prompt rows whose logits exist at once


def _top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, which leaves the order of ties to the batch's size. Here the lower token comes first."""
    if not count:
        return logprobs[:, :0], logprobs[:, :0].long()
    # Sort by one int64: the bits of |logprob|, which order as the values do, and below them the token.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    keys.add_(torch.arange(logprobs.shape[1], device=keys.device))
    tokens = keys.topk(count, largest=False).indices
    return logprobs.gather(1, tokens), tokens


class Scores(NamedTuple):
    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, count]
    top_tokens: Tensor

    @staticmethod
    def of(logits: Tensor, tokens: Tensor, count: int) -> "Scores":
        """Copied to the host, which may not have them yet."""
        vocab = logits.shape[1]
        # torch sums a row in an order that depends on its alignment.
        even = torch.nn.functional.pad(logits, (0, -vocab % 8), value=-torch.inf) if vocab % 8 else logits
        logprobs = even.log_softmax(1, dtype=torch.float32)[:, :vocab].nan_to_num_(LEAST_LOGPROB, neginf=LEAST_LOGPROB)
        parts = logprobs.gather(1, tokens.long()[:, None])[:, 0], *_top(logprobs, count)
        return Scores(*(part.to("cpu", non_blocking=True) for part in parts))

    def entries(self, counts: list[int]) -> list[Logprobs]:
        rows = zip(self.chosen.tolist(), self.top_tokens.tolist(), self.top_values.tolist(), counts, strict=True)
        return [Logprobs(chosen, list(zip(ids[:n], values[:n], strict=True))) for chosen, ids, values, n in rows]


@dataclass(frozen=True)
class Samples:
    """One step's tokens on their way to the host."""

    sequences: list[Sequence]
    tokens: Tensor
    scored: dict[int, int]  # row -> how many top logprobs it asked for
    scores: Scores | None
    arrived: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.arrived is None or self.arrived.query()

    def wait(self) -> tuple[list[int], dict[int, Logprobs]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        entries = self.scores.entries(list(self.scored.values())) if self.scores else []
        return self.tokens.tolist(), dict(zip(self.scored, entries, strict=True))


class Sampler:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.decoder, self.sampled, self.device = runner.decoder, runner.sampled, runner.sampled.device

    def last_rows(self, result: Result, chunks: list[Chunk]) -> tuple[Tensor, Tensor | None]:
        """The logits of each chunk that samples, and its token if a graph has drawn that."""
        ends = accumulate(chunk.end - chunk.start for chunk in chunks)
        rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
        leading = rows[-1] == len(rows) - 1  # they are the batch's first rows, so a slice will do
        pick = slice(len(rows)) if leading else rows
        drawn = result.tokens[: len(rows)] if leading and result.tokens is not None else None
        return self.runner.logits(result, pick), drawn

    def sample(
        self, logits: Tensor, tokens: Tensor | None, chunks: list[Chunk], masks: dict[int, NDArray[np.int32]]
    ) -> Samples:
        """All earlier tokens of these chunks' sequences must be known. `masks` holds the grammars' masks by row."""
        sequences = [chunk.sequence for chunk in chunks]
        params = [sequence.request.params for sequence in sequences]
        filtered = logits
        if masks or any(p.logit_bias or p.min_tokens or filters.penalises(p) or filters.truncates(p) for p in params):
            filtered, tokens = logits.to(torch.float32, copy=True), None
            filters.apply_penalties(filtered, sequences)
            filters.add_biases(filtered, sequences)
            filters.apply_masks(filtered, masks)
            filters.truncate(filtered, sequences)
        if tokens is None:
            draw_inputs = upload(self.runner.draws.pack(chunks, len(chunks)), self.device)
            tokens = self.runner.draws.draw(filtered, draw_inputs)
        for row, sequence in enumerate(sequences):
            sequence.sample_row = row

        scored = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        scores = None
        if scored:
            rows = upload(np.array(list(scored)), self.device)
            scores = Scores.of(logits[rows], self.sampled[rows], max(scored.values()))
        return Samples(sequences, tokens.to("cpu", non_blocking=True), scored, scores, self._mark())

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
                logits = self.runner.logits(result, slice(row, row + len(following)))
                found = Scores.of(logits, upload(np.array(following), self.device), count)
                if arrived := self._mark():
                    arrived.synchronize()
                scores.extend(found.entries([count] * len(following)))
            first += end - start

    def warm_up(self, logits: Tensor) -> None:
        """Runs the costliest settings on a full batch."""
        rows = len(self.sampled)
        Scores.of(logits, self.sampled[:1].expand(len(logits)), 1)
        everything = SamplingParams(top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=1)
        mask = np.full(-(-logits.shape[1] // 32), -1, np.int32)
        for params, masks in ((SamplingParams(), {}), (everything, dict.fromkeys(range(rows), mask))):
            sequence = Sequence(Request("", [0], 1, 1, 0, frozenset(), params))
            self.sample(logits[:rows], None, [Chunk(sequence, 0, 1, True)] * rows, masks).wait()

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
