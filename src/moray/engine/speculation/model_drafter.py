"""Drafts from a draft model, which never leave the device.

The model follows the target over the same rows, which fills its cache. Its result at a sequence's last right row gives
the first draft, and each further draft takes one more pass.
"""

from collections import abc
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from moray.engine.runner.lags import Lags
from moray.engine.runner.uploads import upload
from moray.engine.speculation.backlog import StepBacklog
from moray.engine.speculation.drafter import DraftVote, TokenLists
from moray.engine.speculation.passes import DraftRunner, Guesses
from moray.kernels.profiling import profile_range
from moray.messages.plan import StepPlan, Vote
from moray.scheduler.sequence import Chunk, Sequence

PLANS = 64
"""That it remembers, since steps repeat."""


class ModelDrafter:
    def __init__(self, runner: DraftRunner, rank: int, ranks: int) -> None:
        self.runner, self._rank = runner, rank
        self._backlog = StepBacklog(runner.decoder.given, ranks)
        self._origins: dict[Sequence, int] = {}
        """In its last pass after the target: a sequence's row, less that row's position."""
        self._plan = lru_cache(PLANS)(self._plan_for)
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
        self._defers = not self._depth and self._backlog.may_wait(votes)
        if self._depth:
            self._pass_plan = self._plan(tuple((vote.drafting, True, False) for vote in draft_votes))

    def draft(self, chunks: list[Chunk], lags: Lags) -> TokenLists:
        if any(self._backlog.tokens) and not (self._defers and self._backlog.has_room(self._votes)):
            self._catch_up()
        wanted, place = [], self.runner.draws.drafts_place
        for sequence, start, end, _ in chunks:
            row = 0 if sequence.done else self._origins[sequence] + start - 1  # it may have ended since `offer`
            wanted.append(Guesses(sequence, start, row, end - start - 1, place))
            place += end - start - 1
        if self._depth:
            self.runner.guess(wanted, self._depth, self._rank, self._pass_plan, lags)
        return {one.sequence: [-1 - one.place - index for index in range(one.drafts)] for one in wanted}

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
        plan = self._plan(tuple((vote.tokens, vote.decoding, vote.eager) for vote in self._votes))
        self._run([(one, start, end) for one, start, end, _ in chunks], drawn, plan)

    def _plan_for(self, ranks: tuple[tuple[int, bool, bool], ...]) -> StepPlan:
        """From each rank's `tokens`, `decoding` and `eager`."""
        return self.runner.planner.plan([Vote(0, tokens, decoding, eager=eager) for tokens, decoding, eager in ranks])

    def _catch_up(self) -> None:
        runner, backlog = self.runner, self._backlog
        plan = self._plan(tuple((tokens, not tokens, False) for tokens in backlog.tokens))
        stretches = backlog.take(runner.draws.sequences)
        if rows := runner.tp_group.announce(list(chain.from_iterable(one.rows for one in stretches.values()))):
            order = upload(np.array(rows), backlog.states.device)
            torch.index_select(backlog.states, 0, order, out=runner.decoder.given[: len(rows)])
        self._run([(one, start, start + len(own)) for one, (start, own) in stretches.items()], {}, plan)

    def _run(self, spans: list[tuple[Sequence, int, int]], drawn: TokenLists, plan: StepPlan) -> None:
        """Each row takes the token after its own."""
        runs, row, self._origins = [], 0, {}
        for sequence, start, end in spans:
            draws = drawn.get(sequence) or [-1 - sequence.sample_row] * (len(sequence.tokens) <= end)
            runs.append((sequence, start, sequence.tokens[start + 1 : end + 1 - len(draws)] + draws))
            self._origins[sequence] = row - start
            row += end - start
        with profile_range("draft follow"):
            self.runner.follow(runs, self._rank, plan)
