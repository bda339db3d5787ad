"""The step loop. All ranks of a group run it in lock-step, and sleep together when none has work."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from moray.comm.group import Group
from moray.engine.inbox import Inbox
from moray.engine.pipeline import Pipeline
from moray.engine.requests import Requests
from moray.engine.runner.runner import Runner
from moray.engine.sampling.grammar import Grammars
from moray.messages.plan import StepPlan, Vote
from moray.messages.requests import Request
from moray.messages.status import Report, Totals
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk


class BackgroundTask(Protocol):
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
    """A rank's requests, and the loop that advances them while the rank is in a group."""

    def __init__(self, scheduler: Scheduler, grammars: Grammars, inbox: Inbox) -> None:
        self.scheduler, self.inbox = scheduler, inbox
        self.background_task: BackgroundTask | None = None
        self.step = 0
        self.phase = Phase(0, "idle", time.monotonic())
        self.totals = Totals()
        self._requests = Requests(scheduler, grammars, inbox)
        self._unexecuted: list[Chunk] = []
        self._attached = self._stopping = False

    def attach(
        self, runner: Runner, group: Group, background_task: BackgroundTask, *, capacity: int, eager_waits: bool
    ) -> None:
        """`eager_waits` says that a step outside a graph keeps the host busy until the device has run it."""
        self.inbox.run_actions()  # orders for the last group's chore must not reach this one's
        self.runner, self.group, self.background_task = runner, group, background_task
        self.capacity, self.eager_waits = capacity, eager_waits
        self._pipeline = Pipeline(runner, self._requests, self._enter, self._publish)
        self._earlier_all2all = self.totals.all2all_seconds
        self._attached, self._stopping = True, False
        self._enter("idle")

    def detach(self) -> None:
        """Let go of the group, and take back every step that is not known to have run with all its ranks."""
        if self._attached:
            self.scheduler.rewind(self._pipeline.discard() + self._unexecuted)
            del self.runner, self.group, self._pipeline
            self._attached, self.background_task, self._unexecuted = False, None, []
            self.step += 2  # beyond any step that a late call from an old peer can wake

    def submit(self, requests: list[Request]) -> None:
        """From any thread, like `abort` and `stop`."""
        self.inbox.post(lambda: self._requests.add(requests))

    def abort(self, ids: list[str]) -> None:
        self.inbox.post(lambda: self._requests.remove(ids))

    def stop(self) -> None:
        """Make `run` return on every rank of the group, before the same step."""
        self.inbox.post(lambda: setattr(self, "_stopping", True))

    @torch.inference_mode()
    def run(self, hooks: Hooks) -> None:
        self._hooks = hooks
        try:
            self._loop()
        finally:
            self._publish()  # the outputs of steps that ended well before a peer was lost

    def _loop(self) -> None:
        self._sleep()
        while True:
            began = self._enter("schedule")
            self.inbox.run_actions()
            self.group.check()
            self._unexecuted = chunks = self.scheduler.schedule()
            asked = self._enter("agree")
            votes = self._vote(chunks)
            waited = time.monotonic() - asked
            if any(vote.stop for vote in votes):
                self._pipeline.deliver()
                return
            background_votes = [vote.background_task for vote in votes]
            if self.background_task and any(background_votes):
                self._enter("chore")
                self.background_task.run(self.step, background_votes)
            plan = StepPlan.agree(votes, self.runner.buckets, self.capacity, self.runner.tp_group.size)
            self._unexecuted = []
            if plan.rounds:
                self._pipeline.execute(chunks, plan, self.group.rank, waits=self.eager_waits and not plan.graph)
                self._count(time.monotonic() - began, waited)
            else:
                self._pipeline.deliver()
            self.step += 1
            if not plan.rounds and not any(background_votes):
                self._sleep()

    def _vote(self, chunks: list[Chunk]) -> list[Vote]:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        mine = Vote(
            self.step,
            tokens,
            tokens == len(chunks),
            self._stopping,
            self.background_task.vote() if self.background_task else 0,
        )
        shared = self.group.share(mine)
        votes = [
            Vote(step, rows, bool(decoding), bool(stop), background_task)
            for step, rows, decoding, stop, background_task in shared
        ]
        if any(vote.step != self.step for vote in votes):
            raise RuntimeError(f"the ranks are at different steps: {[vote.step for vote in votes]}")
        return votes

    def _publish(self) -> None:
        self._hooks.publish(Report(self._requests.take_outputs(), self.scheduler.load))

    def _sleep(self) -> None:
        """Until some rank has work. That rank wakes the others."""
        self._enter("idle")
        scheduler = self.scheduler
        while not (
            scheduler.running
            or scheduler.waiting
            or self._stopping
            or (self.background_task and self.background_task.vote())
        ):
            self.group.check()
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
            self._earlier_all2all + self.runner.all2all_seconds(),
        )

    def _enter(self, phase: str) -> float:
        self.phase = Phase(self.step, phase, time.monotonic())
        return self.phase.since
