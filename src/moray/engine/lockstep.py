"""How the ranks of a group come to the same plan for each step, and what the steps have cost."""

import time
from typing import NamedTuple

from moray.comm.group import Group
from moray.engine.prompt_gate import PromptGate
from moray.engine.runner.runner import Runner
from moray.messages.plan import StepPlan, Vote
from moray.messages.status import Totals
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk


class Agreement(NamedTuple):
    plan: StepPlan
    stop: bool
    background_votes: list[int]


class Lockstep:
    """One rank's part, for as long as it is in one group. Each step calls the methods in their order here."""

    def __init__(self, scheduler: Scheduler, runner: Runner, group: Group, earlier: Totals) -> None:
        self._scheduler, self._runner, self._group = scheduler, runner, group
        self._gate, self._replayed = PromptGate(), False
        self._earlier_all2all = earlier.all2all_seconds
        self._began = self._peer_wait = 0.0

    def schedule(self) -> list[Chunk]:
        self._began = time.monotonic()
        self._group.check()
        return self._scheduler.schedule(prompts=self._gate.open)

    def agree(self, step: int, chunks: list[Chunk], *, stop: bool, background_vote: int) -> Agreement:
        """Collective."""
        runner, scheduler, began = self._runner, self._scheduler, time.monotonic()
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        decoding = tokens == len(chunks)
        eager = not decoding and not runner.suits_graph(chunks)
        waits = bool(scheduler.waiting) and len(scheduler.running) < scheduler.max_sequences
        goes_on = bool(chunks) and (not chunks[-1].samples or tokens == scheduler.token_budget)
        mine = Vote(step, tokens, decoding, stop, background_vote, eager, waits, goes_on)
        votes = self._share(mine)
        self._peer_wait = time.monotonic() - began
        if any(vote.step != step for vote in votes):
            raise RuntimeError(f"the ranks are at different steps: {[vote.step for vote in votes]}")
        self._gate.follow(self._about_prompts(votes)[:: runner.tp_group.size])
        plan = runner.planner.plan(votes)
        self._replayed = bool(plan.shapes)
        return Agreement(plan, any(vote.stop for vote in votes), [vote.background_task for vote in votes])

    def count(self, before: Totals) -> Totals:
        """The totals after a step in which some rank had tokens."""
        return before._replace(
            preemptions=self._scheduler.preemptions,
            steps=before.steps + 1,
            graph_steps=before.graph_steps + self._replayed,
            step_seconds=before.step_seconds + time.monotonic() - self._began,
            peer_wait_seconds=before.peer_wait_seconds + self._peer_wait,
            all2all_seconds=self._earlier_all2all + self._runner.all2all_seconds(),
            page_ages=self._scheduler.pool.clock.ages,
        )

    def _share(self, mine: Vote) -> list[Vote]:
        return [Vote._make(values) for values in self._group.share(mine)]

    def _about_prompts(self, votes: list[Vote]) -> list[Vote]:
        """The votes as the prompt gate must see them."""
        return votes
