"""Drafts from a draft model, which never leave the device.

After each of the target's steps the model follows it over the same rows, which fills its cache. Its result at a
sequence's last right row gives the first draft, and each further draft takes one more pass.
"""

from collections import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moray.engine.runner.inputs import upload
from moray.engine.sampling.draws import Draws
from moray.engine.speculation.drafter import DraftVote, TokenLists
from moray.engine.speculation.passes import DraftRunner
from moray.kernels.profiling import profile_range
from moray.messages.plan import Vote
from moray.scheduler.sequence import Chunk, Sequence


class _ChunkTokens(list[int]):
    """Stands for a sequence's tokens, of which only one chunk's are asked for."""

    def __getitem__(self, _: Any) -> Any:
        return self


class _DraftView(Sequence):
    """What a step's inputs need of a sequence. The draft model's cache has the pages of one of the target's tables."""

    def __init__(self, sequence: Sequence, table: int, tokens: list[int]) -> None:
        self.done, self.tokens = sequence.done, _ChunkTokens(tokens)
        self.tables, self.dropped = sequence.tables[table : table + 1], [0]


class ModelDrafter:
    def __init__(self, runner: DraftRunner, draws: Draws, rank: int, table: int, place: int) -> None:
        """`table` is a KV cache group without a window. The drafts go to `sampled` from `place` on."""
        self.runner, self._draws, self._rank, self._table, self._place = runner, draws, rank, table, place
        self._hidden = runner.decoder.carried[:0]  # of its pass over the last step
        self._followed: dict[Sequence, tuple[Chunk, int]] = {}  # in that pass: each chunk that drew, and its first row

    def offer(self, chunk: Chunk, most: int) -> int:
        last = self._followed.get(chunk.sequence)
        return most if last and last[0].start < chunk.start <= last[0].end else 0

    def plan(self, votes: abc.Sequence[Vote], draft_votes: abc.Sequence[DraftVote]) -> None:
        planner = self.runner.planner
        self._follow_plan, self._depth = planner.plan(votes), max(vote.depth for vote in draft_votes)
        if self._depth > 1:
            self._pass_plan = planner.plan([Vote(0, vote.drafting, decoding=True) for vote in draft_votes])

    def draft(self, chunks: list[Chunk]) -> TokenLists:
        drafts: dict[Sequence, list[int]] = {chunk.sequence: [] for chunk in chunks}
        if not self._depth:
            return drafts
        runner, decoder, place = self.runner, self.runner.decoder, self._place
        rows = runner.tp_group.announce([self._row_before(chunk) for chunk in chunks])
        hidden = self._hidden[upload(np.array(rows, np.int64), self._hidden.device)]
        for index in range(self._depth):
            with profile_range(f"draft {index}"):
                wanting = [chunk for chunk in chunks if chunk.start + 1 + index < chunk.end]
                if index:
                    decoder.carried[: len(rows)] = hidden
                    fed = [self._view(one, start + index - 1, drafts[one][-1:]) for one, start, _, _ in wanting]
                    hidden = runner.forward(fed, self._rank, self._pass_plan)[: len(rows)]
                if not rows:
                    continue
                logits = decoder.logits(hidden, runner.tp_group)
                if wanting:
                    guessed = [chunk._replace(end=chunk.start + 1 + index) for chunk in wanting]
                    tokens = self._draws.guess(logits[: len(wanting)], guessed)
                    torch.clamp(tokens, min=0, out=runner.sampled[place : place + len(wanting)])
                for chunk in wanting:
                    drafts[chunk.sequence].append(-1 - place)
                    place += 1
        return drafts

    def follow(self, chunks: list[Chunk], hidden: Tensor, drawn: TokenLists) -> None:
        views, row, self._followed = [], 0, {}
        for chunk in chunks:
            sequence, start, end, samples = chunk
            draws = drawn[sequence] if samples else []
            views.append(self._view(sequence, start, sequence.tokens[start + 1 : end + 1 - len(draws)] + draws))
            if samples:
                self._followed[sequence] = chunk, row
            row += end - start
        with profile_range("draft follow"):
            if len(hidden):
                self.runner.decoder.carry_from_target(hidden, self.runner.tp_group)
            self._hidden = self.runner.forward(views, self._rank, self._follow_plan)

    def _row_before(self, chunk: Chunk) -> int:
        last, row = self._followed[chunk.sequence]
        return row + chunk.start - 1 - last.start

    def _view(self, sequence: Sequence, start: int, tokens: list[int]) -> Chunk:
        return Chunk(_DraftView(sequence, self._table, tokens), start, start + len(tokens), False)
