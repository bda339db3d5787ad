"""The step loop. All ranks of a group run it in lock-step, and sleep together when none has work."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from moray.comm.group import Group
from moray.engine.grammar import Grammars
from moray.engine.inbox import Inbox
from moray.engine.pipeline import Pipeline
from moray.engine.requests import Requests
from moray.engine.runner import Runner
from moray.messages.plan import StepPlan, Vote
from moray.messages.requests import Request
from moray.messages.status import Report, Totals
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk


class Chore(Protocol):
    """Work of the whole group that goes on between steps. Both methods run on the engine thread."""

    def vote(self) -> int:
        """0 when it needs no step. It may be asked more than once for a step."""

    def run(self, step: int, votes: list[int]) -> None:
        """Called on every rank, with the same arguments, before each step in which any vote is not 0."""


@dataclass(frozen=True)
class Hooks:
    """Called on the engine thread, so they must not block."""

    publish: Callable[[Report], None]
    wake_peers: Callable[[int], None]


class Phase(NamedTuple):
    step: int
    name: str
    since: float  # time.monotonic()


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        group: Group,
        grammars: Grammars,
        *,
        capacity: int,
        eager_waits: bool,
    ) -> None:
        """`eager_waits` says that a step outside a graph keeps the host busy until the device has run it."""
        self.runner, self.scheduler, self.group = runner, scheduler, group
        self.capacity, self.eager_waits = capacity, eager_waits
        self.inbox = Inbox()
        self.chore: Chore | None = None
        self.step = 0
        self.phase = Phase(0, "idle", time.monotonic())
        self.totals = Totals()
        self._requests = Requests(scheduler, grammars, self.inbox)
        self._pipeline = Pipeline(runner, self._requests, self._enter, self._publish)
        self._stopping = False

    def submit(self, requests: list[Request]) -> None:
        """From any thread, like `abort` and `stop`."""
        self.inbox.post(lambda: self._requests.add(requests))

    def abort(self, ids: list[str]) -> None:
        self.inbox.post(lambda: self._requests.remove(ids))

    def stop(self) -> None:
        """Make `run` return on every rank of the group."""
        self.inbox.post(lambda: setattr(self, "_stopping", True))

    @torch.inference_mode()
    def run(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._sleep()
        while True:
            began = self._enter("schedule")
            self.inbox.run_actions()
            chunks = self.scheduler.schedule()
            asked = self._enter("agree")
            votes = self._vote(chunks)
            waited = time.monotonic() - asked
            if any(vote.stop for vote in votes):
                return
            chores = [vote.chore for vote in votes]
            if self.chore and any(chores):
                self._enter("chore")
                self.chore.run(self.step, chores)
            plan = StepPlan.agree(votes, self.runner.buckets, self.capacity, self.runner.replica.size)
            if plan.rounds:
                self._pipeline.execute(chunks, plan, self.group.rank, waits=self.eager_waits and not plan.graph)
                self._count(time.monotonic() - began, waited)
            else:
                self._pipeline.deliver()
            self.step += 1
            if not plan.rounds and not any(chores):
                self._sleep()

    def _vote(self, chunks: list[Chunk]) -> list[Vote]:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        mine = Vote(self.step, tokens, tokens == len(chunks), self._stopping, self.chore.vote() if self.chore else 0)
        shared = self.group.share(mine)
        votes = [Vote(step, rows, bool(decoding), bool(stop), chore) for step, rows, decoding, stop, chore in shared]
        if any(vote.step != self.step for vote in votes):
            raise RuntimeError(f"the ranks are at different steps: {[vote.step for vote in votes]}")
        return votes

    def _publish(self) -> None:
        self._hooks.publish(Report(self._requests.take_outputs(), self.scheduler.load))

    def _sleep(self) -> None:
        """Until some rank has work. That rank wakes the others."""
        self._enter("idle")
        scheduler = self.scheduler
        while not (scheduler.running or scheduler.waiting or self._stopping or (self.chore and self.chore.vote())):
            if self.inbox.wait(self.step):
                return
            self.inbox.run_actions()
            self._publish()
        self._hooks.wake_peers(self.step)

    def _count(self, seconds: float, waited: float) -> None:
        before = self.totals
        self.totals = Totals(
            self.scheduler.preemptions,
            before.steps + 1,
            before.step_seconds + seconds,
            before.peer_wait_seconds + waited,
            self.runner.all2all_seconds(),
        )

    def _enter(self, phase: str) -> float:
        self.phase = Phase(self.step, phase, time.monotonic())
        return self.phase.since
