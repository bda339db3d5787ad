"""The step loop with drafts.

Where a sequence stands after a step with drafts depends on how many were right. So the host takes such a step's tokens
before it schedules the next, while the drafter's pass over that step runs. Any other step is queued ahead as usual.
"""

import time
from itertools import zip_longest

from moray.comm.group import Group
from moray.config.speculation import SpeculativeConfig
from moray.engine.engine import Engine
from moray.engine.experts.mover import Mover
from moray.engine.inbox import Inbox
from moray.engine.lockstep import Lockstep
from moray.engine.runner.runner import Result, Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.sampling.sampler import LastRows
from moray.engine.speculation.depth import DepthChooser
from moray.engine.speculation.drafter import Drafter, DraftVote, TokenLists
from moray.engine.speculation.room import DraftRoom, is_decode
from moray.engine.speculation.verification import NO_QUOTA, Verification, drafts_in_place
from moray.messages.plan import StepPlan, Vote
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk


class DraftingLockstep(Lockstep):
    """One exchange carries both votes."""

    mine: DraftVote
    votes: list[Vote]
    draft_votes: list[DraftVote]

    def _share(self, mine: Vote) -> list[Vote]:
        rows = self._group.share((*mine, *self.mine))
        self.votes = [Vote._make(row[: len(mine)]) for row in rows]
        self.draft_votes = [DraftVote._make(row[len(mine) :]) for row in rows]
        return self.votes

    def _about_prompts(self, votes: list[Vote]) -> list[Vote]:
        """Drafts make a step mixed. If they counted as prompts, the gate would stay shut."""
        return [vote._replace(decoding=not own.prompts) for vote, own in zip(votes, self.draft_votes, strict=True)]


class SpeculativeEngine(Engine):
    drafter: Drafter
    draws_place: int
    """Where `Runner.sampled` has room for the draws at drafts. Set both before each `attach`."""
    _lockstep: DraftingLockstep

    def __init__(
        self, scheduler: Scheduler, grammars: Grammars, inbox: Inbox, config: SpeculativeConfig, step_drafts: int
    ) -> None:
        super().__init__(scheduler, grammars, inbox)
        self.fixed_depth = config.num_speculative_tokens
        self._config, self._room = config, DraftRoom(scheduler, step_drafts)
        self._launched: Verification | None = None  # of the step whose forward pass is queued
        self._drawing: Verification | None = None  # of the step whose draws are
        self._accepted = self._rejected = 0  # since the last vote
        self._owed = 0.0  # the fraction of a draft that synthetic acceptance carries over
        self.totals = self.totals._replace(accepted_by_position=(0,) * config.deepest)

    def attach(self, runner: Runner, group: Group, mover: Mover, *, eager_waits: bool) -> None:
        super().attach(runner, group, mover, eager_waits=eager_waits)
        self._lockstep = DraftingLockstep(self.scheduler, runner, group, self.totals)
        self._chooser, self._voted = DepthChooser(self._config.deepest), time.monotonic()

    def detach(self) -> None:
        self._launched = self._drawing = None
        self._room.settle()
        super().detach()
        vars(self).pop("drafter", None)

    def _schedule(self) -> list[Chunk]:
        if self._drawing:
            self._collect()
        plain = super()._schedule()
        depth = self.fixed_depth or self._chooser.depth
        chunks = self._room.widen(plain, depth, self.drafter.offer) if depth else plain
        decodes, widened, now = sum(map(is_decode, plain)), self._room.widened, time.monotonic()
        self._lockstep.mine = DraftVote(
            decodes=decodes,
            drafting=len(widened),
            depth=widened[0].end - widened[0].start - 1 if widened else 0,
            prompts=decodes < len(plain),
            accepted=self._accepted,
            rejected=self._rejected,
            microseconds=int(1e6 * (now - self._voted)),
        )
        self._accepted, self._rejected, self._voted = 0, 0, now
        return chunks

    def _forward(self, chunks: list[Chunk], plan: StepPlan) -> tuple[Result, LastRows | None]:
        votes, widened = self._lockstep.draft_votes, self._room.widened
        if not self.fixed_depth:
            self._chooser.observe(votes)
        self.drafter.plan(self._lockstep.votes, votes)
        drafts = self.drafter.draft(widened)
        if not widened:
            return super()._forward(chunks, plan)
        with drafts_in_place(widened, drafts):
            result = self.runner.forward(chunks, self.group.rank, plan)
        self._launched = Verification(chunks, widened, drafts, self._requests)
        return result, (self.runner.logits(result, self._launched.rows), None)

    def _sample(self, chunks: list[Chunk], result: Result, last_rows: LastRows | None, *, masks_started: bool) -> None:
        verification, self._launched = self._launched, None
        later: TokenLists = {}
        if verification is None:
            super()._sample(chunks, result, last_rows, masks_started=masks_started)
        else:
            assert last_rows
            logits, first = last_rows[0], verification.first
            super()._sample(first, result, (logits[: len(first)], None), masks_started=masks_started)
            self._drawing = verification
            later = verification.draw(self._sampler, logits, self.draws_place, self._collect, self._quotas())
        sampled = (chunk.sequence for chunk in chunks if chunk.samples)
        drawn = {sequence: [-1 - sequence.sample_row, *later.get(sequence, ())] for sequence in sampled}
        self.drafter.follow(chunks, result.hidden, drawn)

    def _collect(self) -> None:
        super()._collect()
        if self._drawing is None:
            return
        with self._phase("collect"):
            self._drawing.read()
        if (outcome := self._drawing.outcome) is None:
            return
        totals, widened = self.totals, self._room.widened
        positions = zip_longest(totals.accepted_by_position, outcome.accepted, fillvalue=0)
        self.totals = totals._replace(
            drafts=totals.drafts + len(widened),
            draft_tokens=totals.draft_tokens + sum(chunk.end - chunk.start - 1 for chunk in widened),
            accepted_by_position=tuple(before + now for before, now in positions),
        )
        self._accepted, self._rejected, self._drawing = sum(outcome.accepted), outcome.rejected, None
        self._room.settle()

    def _quotas(self) -> list[int] | None:
        """For synthetic acceptance. It spares requests for logprobs, with which a benchmark checks its engine."""
        if (length := self._config.synthetic_acceptance_length) is None:
            return None
        quotas = []
        for chunk in self._room.widened:
            whole: float = NO_QUOTA
            if chunk.sequence.request.params.logprobs is None:
                whole, self._owed = divmod(self._owed + length - 1, 1)
            quotas.append(int(whole))
        return quotas
