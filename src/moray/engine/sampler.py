"""Batched sampling and logprobs. A draw depends on the request's seed and the token's position alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.engine import filters
from moray.engine.inputs import upload
from moray.messages.requests import LEAST_LOGPROB, Logprobs
from moray.models.decoder import Decoder
from moray.scheduler.sequence import Chunk, Sequence

SCORED_ROWS = 256  # prompt rows whose logits exist at once


class Scores(NamedTuple):
    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, count]
    top_tokens: Tensor

    @staticmethod
    def of(logits: Tensor, tokens: Tensor, count: int) -> "Scores":
        """Copied to the host, which may not have them yet."""
        logprobs = logits.log_softmax(1, dtype=torch.float32).nan_to_num_(LEAST_LOGPROB, neginf=LEAST_LOGPROB)
        parts = logprobs.gather(1, tokens.long()[:, None])[:, 0], *logprobs.topk(count)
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


def draw_keys(seeds: list[int], positions: list[int]) -> NDArray[np.int64]:
    """SplitMix64's finaliser, over the seed and then over that plus the position."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    return mix(mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64)).view(np.int64)


class Sampler:
    def __init__(self, decoder: Decoder, sampled: Tensor) -> None:
        self.decoder, self.sampled, self.device = decoder, sampled, sampled.device

    def last_logits(self, hidden: Tensor, chunks: list[Chunk]) -> Tensor:
        """One row for each chunk that samples."""
        ends = np.cumsum([chunk.end - chunk.start for chunk in chunks], dtype=np.int64)
        rows = ends[[chunk.samples for chunk in chunks]] - 1
        leading = not len(rows) or rows[-1] == len(rows) - 1
        return self.decoder.logits(hidden[: len(rows)] if leading else hidden[upload(rows, self.device)])

    def sample(self, logits: Tensor, sequences: list[Sequence], masks: dict[int, NDArray[np.int32]]) -> Samples:
        """All earlier tokens of these sequences must be known. `masks` holds the grammars' masks by row."""
        params = [sequence.request.params for sequence in sequences]
        filtered = logits
        if masks or any(p.logit_bias or p.min_tokens or filters.penalises(p) or filters.truncates(p) for p in params):
            filtered = logits.to(torch.float32, copy=True)
            filters.apply_penalties(filtered, sequences)
            filters.add_biases(filtered, sequences)
            filters.apply_masks(filtered, masks)
            filters.truncate(filtered, sequences)
        temperatures = np.array([p.temperature * (p.temperature >= filters.COLDEST) for p in params], "f")
        keys = draw_keys([s.request.seed for s in sequences], [len(s.tokens) for s in sequences])
        tokens = self.decoder.ops.draw(filtered, upload(temperatures, self.device), upload(keys, self.device))
        # A failed row's request ends on the host, but the next step may already count on a token from it.
        valid = torch.clamp(tokens, min=0, out=self.sampled[: len(tokens)])
        for row, sequence in enumerate(sequences):
            sequence.sample_row = row

        scored = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        scores = None
        if scored:
            rows = upload(np.array(list(scored)), self.device)
            scores = Scores.of(logits[rows], valid[rows], max(scored.values()))
        return Samples(sequences, tokens.to("cpu", non_blocking=True), scored, scores, self._mark())

    def score_prompts(self, hidden: Tensor, chunks: list[Chunk]) -> None:
        """Extend the prompt logprobs of the sequences that want them. This waits for the device."""
        first = 0
        for sequence, start, end, _ in chunks:
            scores, count = sequence.prompt_logprobs, sequence.request.params.prompt_logprobs or 0
            stop = min(end, sequence.request.prompt_len - 1)
            while scores is not None and (at := len(scores)) < stop:
                following = sequence.tokens[at + 1 : min(at + SCORED_ROWS, stop) + 1]
                logits = self.decoder.logits(hidden[first + at - start :][: len(following)])
                found = Scores.of(logits, upload(np.array(following), self.device), count)
                if arrived := self._mark():
                    arrived.synchronize()
                scores += found.entries([count] * len(following))
            first += end - start

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
