"""Drafts from a draft model, which never leave the device.

The model follows the target over the same rows, which fills its cache. Its result at a sequence's last right row gives
the first draft, and each further draft takes one more pass.
"""

from collections import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moray.engine.runner.lags import Lags
from moray.engine.runner.uploads import upload
from moray.engine.speculation.backlog import StepBacklog
from moray.engine.speculation.drafter import DraftVote, TokenLists
from moray.engine.speculation.passes import DraftRunner
from moray.kernels.profiling import profile_range
from moray.messages.plan import StepPlan, Vote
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
    def __init__(self, runner: DraftRunner, rank: int, ranks: int, table: int) -> None:
        """`table` is a KV cache group without a window."""
        self.runner, self._rank, self._table = runner, rank, table
        self._backlog = StepBacklog(runner.decoder.given, ranks)
        self._hidden = runner.decoder.carried[:0]  # of its last pass after the target
        self._origins: dict[Sequence, int] = {}  # for that pass: a sequence's row, less the row's position
        self._last_step: list[Chunk] = []
        self._ready: set[Sequence] | None = None  # those of that step, once they are asked for

    def offer(self, chunk: Chunk, most: int, lag: int) -> int:
        """The first draft needs the target's state at the row before, from the last step."""
        if self._ready is None:
            self._ready = {one.sequence for one in self._last_step}
        return most if chunk.sequence in self._ready else 0

    def plan(self, votes: abc.Sequence[Vote], draft_votes: abc.Sequence[DraftVote]) -> None:
        self._votes, self._depth = votes, max(vote.depth for vote in draft_votes)
        self._follows = any(vote.lasting for vote in draft_votes)
        self._defers = not self._depth and self._backlog.has_room(votes, emptied=True)
        if self._depth > 1:
            passing = [Vote(0, vote.drafting, decoding=True) for vote in draft_votes]
            self._pass_plan = self.runner.planner.plan(passing)

    def draft(self, chunks: list[Chunk], lags: Lags) -> TokenLists:
        if any(self._backlog.tokens) and not (self._defers and self._backlog.has_room(self._votes)):
            self._catch_up()
        drafts: dict[Sequence, list[int]] = {chunk.sequence: [] for chunk in chunks}
        place = self.runner.drafts_place
        for index in range(self._depth):
            wanting = [chunk for chunk in chunks if chunk.start + 1 + index < chunk.end]
            guessed = [Chunk(one, start + index, start + index + 1, True) for one, start, _, _ in wanting]
            with profile_range(f"draft {index}"):
                if index:
                    fed = [self._view(one, start - 1, drafts[one][-1:]) for one, start, _, _ in guessed]
                    pairs = zip(fed, guessed, strict=True)
                    both = {
                        **lags,
                        **{view.sequence: lags[own.sequence] for view, own in pairs if own.sequence in lags},
                    }
                    self.runner.guess_next(fed, guessed, place, self._rank, self._pass_plan, both)
                else:
                    rows = [self._origins[one] + start - 1 for one, start, _, _ in guessed]
                    self.runner.guess_first(self._hidden, rows, guessed, place, lags)
            for chunk in guessed:
                drafts[chunk.sequence].append(-1 - place)
                place += 1
        return drafts

    def follow(self, chunks: list[Chunk], hidden: Tensor, drawn: TokenLists) -> None:
        decoder, tp_group = self.runner.decoder, self.runner.tp_group
        self._last_step, self._ready = chunks if self._follows else [], None
        if not self._follows:
            return
        states = decoder.of_target(hidden, tp_group) if len(hidden) else decoder.given[:0]
        if self._defers:
            self._backlog.add(chunks, states, self._votes, self._rank - tp_group.index)
            return
        if states.data_ptr() != decoder.given.data_ptr():
            decoder.given[: len(states)] = states
        self._run([(one, start, end) for one, start, end, _ in chunks], drawn, self.runner.planner.plan(self._votes))

    def _catch_up(self) -> None:
        runner, backlog = self.runner, self._backlog
        plan = runner.planner.plan([Vote(0, tokens, decoding=not tokens) for tokens in backlog.tokens])
        stretches = backlog.take(runner.most_sequences)
        if rows := runner.tp_group.announce([row for stretch in stretches.values() for row in stretch.rows]):
            order = upload(np.array(rows), backlog.states.device)
            torch.index_select(backlog.states, 0, order, out=runner.decoder.given[: len(rows)])
        self._run([(one, start, start + len(own)) for one, (start, own) in stretches.items()], {}, plan)

    def _run(self, spans: list[tuple[Sequence, int, int]], drawn: TokenLists, plan: StepPlan) -> None:
        """Each row takes the token after its own."""
        views, row, self._origins = [], 0, {}
        for sequence, start, end in spans:
            draws = drawn.get(sequence) or [-1 - sequence.sample_row] * (len(sequence.tokens) <= end)
            views.append(self._view(sequence, start, sequence.tokens[start + 1 : end + 1 - len(draws)] + draws))
            self._origins[sequence] = row - start
            row += end - start
        with profile_range("draft follow"):
            self._hidden = self.runner.follow(views, self._rank, plan)

    def _view(self, sequence: Sequence, start: int, tokens: list[int]) -> Chunk:
        return Chunk(_DraftView(sequence, self._table, tokens), start, start + len(tokens), False)
