"""The step loop with drafts.

Where a sequence stands after a step with drafts depends on how many were right. The next step is queued before the host
knows that: its chunks lag, and the device moves their rows. runner/lags.py has the terms.
"""

import time

from moray.attention.shifts import ShiftingBackend
from moray.comm.group import Group
from moray.config.speculation import SpeculativeConfig
from moray.engine.engine import Engine
from moray.engine.experts.mover import Mover
from moray.engine.inbox import Inbox
from moray.engine.lockstep import Lockstep
from moray.engine.runner.lags import NO_LAGS
from moray.engine.runner.runner import Result, Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.sampling.sampler import LastRows, Samples
from moray.engine.speculation.depth import DepthChooser
from moray.engine.speculation.drafter import Drafter, DraftVote, TokenLists
from moray.engine.speculation.room import DraftedStep, DraftRoom, is_decode
from moray.engine.speculation.verification import Verification
from moray.engine.speculation.verifier import Verifier
from moray.messages.plan import StepPlan, Vote
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk, Sequence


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
    verifier: Verifier
    """Set both before each `attach`."""
    _lockstep: DraftingLockstep

    def __init__(
        self, scheduler: Scheduler, grammars: Grammars, inbox: Inbox, config: SpeculativeConfig, step_drafts: int
    ) -> None:
        super().__init__(scheduler, grammars, inbox)
        self.fixed_depth = config.num_speculative_tokens
        self._config, self._room = config, DraftRoom(scheduler, step_drafts)
        self._scheduled: DraftedStep | None = None  # until its draws are queued
        self._drafts: TokenLists = {}  # of that step
        self._drawing: Verification | None = None  # from then on, until they are collected
        self._lags = NO_LAGS  # which that leaves to the next step
        self._accepted = self._rejected = 0  # since the last vote
        self._owed = 0.0  # the fraction of a draft that synthetic acceptance carries over
        self.totals = self.totals._replace(accepted_by_position=(0,) * config.deepest)

    def attach(self, runner: Runner, group: Group, mover: Mover, *, eager_waits: bool) -> None:
        super().attach(runner, group, mover, eager_waits=eager_waits)
        self._lockstep = DraftingLockstep(self.scheduler, runner, group, self.totals)
        self._chooser, self._voted = DepthChooser(self._config.deepest), time.monotonic()
        self.runs_ahead = isinstance(runner.attention, ShiftingBackend)

    def detach(self) -> None:
        for step in filter(None, [self._scheduled, self._drawing.step if self._drawing else None]):
            self._room.release(step)
        self._scheduled, self._drawing, self._lags = None, None, NO_LAGS
        super().detach()
        vars(self).pop("drafter", None)
        vars(self).pop("verifier", None)

    def _schedule(self) -> list[Chunk]:
        self._scheduled, samples = None, self._in_flight.samples
        if self._drawing and samples and (not self.runs_ahead or self._drawing.partly_read or samples.ready()):
            self._collect()
        chunks = super()._schedule()
        self._scheduled, decodes = (step := DraftedStep(chunks)), sum(map(is_decode, chunks))
        if depth := self.fixed_depth or self._chooser.depth:
            self._room.widen(step, depth, self.drafter.offer, self._lags)
        now = time.monotonic()
        self._lockstep.mine = DraftVote(
            decodes=decodes,
            drafting=len(step.counts),
            depth=max(step.counts.values(), default=0),
            prompts=decodes < len(chunks),
            accepted=self._accepted,
            rejected=self._rejected,
            microseconds=int(1e6 * (now - self._voted)),
            lasting=self.scheduler.prefix_caching or any(one.sequence.request.max_tokens > 2 for one in chunks),
            asked=step.asked,
        )
        self._accepted, self._rejected, self._voted = 0, 0, now
        return chunks

    def _forward(self, chunks: list[Chunk], plan: StepPlan) -> tuple[Result, LastRows | None]:
        votes, step = self._lockstep.draft_votes, self._scheduled
        assert step
        if not self.fixed_depth:
            self._chooser.observe(votes)
        self.drafter.plan(self._lockstep.votes, votes)
        widened, step.launched = step.widened, True
        self._drafts = self.drafter.draft(widened, self._lags)
        with step.in_place(widened, self._drafts):
            result = self.runner.forward(chunks, self.group.rank, plan, self._lags)
        draws_plainly = not widened and any(chunk.samples for chunk in chunks)
        return result, self._sampler.last_rows(result, chunks) if draws_plainly else None

    def _sample(self, chunks: list[Chunk], result: Result, last_rows: LastRows | None, *, masks_started: bool) -> None:
        step, self._scheduled = self._scheduled, None
        assert step
        drawn: TokenLists = {}
        if step.counts:
            self._drawing = verification = Verification(step, self._requests, self._sampler, self.verifier)
            self._lags, drawn = self._room.hold(step), verification.drawn
            samples = verification.draw(result.hidden, self._drafts, self._quotas(step), masks_started=masks_started)
            self._in_flight.expect(samples)
        else:
            super()._sample(chunks, result, last_rows, masks_started=masks_started)
            if self._lockstep.draft_votes[self.group.rank - self.runner.tp_group.index].drafting:
                self.verifier.begin(result.hidden)  # for the leader of its TP group
                self.verifier.end()
        self.drafter.follow(chunks, result.hidden, drawn)

    def _accept(self, samples: Samples) -> None:
        verification, later, totals = self._drawing, self._scheduled, self.totals
        if verification is None:
            super()._accept(samples)
            return
        verification.read(samples)
        step, accepted = verification.step, verification.accepted
        self._room.settle(step, self._lags, accepted, later)
        self._drawing, self._lags = None, NO_LAGS
        if later:
            later.move(accepted)
            self._in_flight.correct(later.chunks)
        by_position = list(totals.accepted_by_position)
        for count in accepted.values():
            for position in range(count):
                by_position[position] += 1
        self.totals = totals._replace(
            drafts=totals.drafts + len(accepted),
            draft_tokens=totals.draft_tokens + sum(step.counts.values()),
            accepted_by_position=tuple(by_position),
        )
        self._accepted += sum(accepted.values())
        self._rejected += verification.rejected

    def _quotas(self, step: DraftedStep) -> dict[Sequence, int]:
        """For synthetic acceptance. It spares requests for logprobs, with which a benchmark checks its engine."""
        quotas = {}
        if (length := self._config.synthetic_acceptance_length) is not None:
            for sequence in step.counts:
                if sequence.request.params.logprobs is None:
                    whole, self._owed = divmod(self._owed + length - 1, 1)
                    quotas[sequence] = int(whole)
        return quotas
