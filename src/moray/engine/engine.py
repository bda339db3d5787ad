"""The step loop. All ranks of a group run it in lock-step, and sleep together when none has work.

`Engine._run_step` shows a whole step. speculation/engine.py adds drafts to its parts.
"""

import time
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import torch

from moray.comm.group import Group
from moray.engine.experts.mover import Mover
from moray.engine.in_flight import InFlight
from moray.engine.inbox import (
    Abort,
    GrammarCompiled,
    Inbox,
    Inspect,
    ProposeMigration,
    Query,
    ReadExpertLoad,
    ReadMoverState,
    Stop,
    Submit,
)
from moray.engine.lockstep import Lockstep
from moray.engine.pacer import PublishPacer
from moray.engine.requests import Requests
from moray.engine.runner.runner import Result, Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.sampling.sampler import LastRows, Sampler, Samples
from moray.kernels.profiling import profile_range
from moray.messages.plan import StepPlan
from moray.messages.status import Report, Totals
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Chunk


class BackgroundTask(Protocol):
    """Work of the whole group between steps, such as moving experts. Both methods run on the engine thread."""

    def vote(self) -> int:
        """0 when it needs no step. It may be asked more than once for a step."""

    def run(self, step: int, votes: list[int]) -> None:
        """Called on every rank, with the same arguments, before each step in which any vote is not 0."""


class Outbox(Protocol):
    """All that leaves the engine thread. Neither method may block."""

    def publish(self, report: Report) -> None:
        """New outputs, if there are any, and the rank's load."""

    def wake_peers(self, step: int) -> None:
        """Have `Inbox.wake(step)` called on every other rank of the group."""


class Phase(NamedTuple):
    step: int
    name: str
    since: float  # time.monotonic()


class Engine:
    """A rank's requests, and the loop that advances them while the rank is in a group.

    It belongs to one thread. Others post to `inbox`, and may read `step`, `phase` and `totals`.
    """

    def __init__(self, scheduler: Scheduler, grammars: Grammars, inbox: Inbox) -> None:
        self.scheduler, self.inbox = scheduler, inbox
        self.background_task: BackgroundTask | None = None
        self.step = 0
        self.phase = Phase(0, "idle", time.monotonic())
        self.totals = Totals()
        self._requests = Requests(scheduler, grammars, inbox)
        self._in_flight, self._pacer = InFlight(), PublishPacer()
        self._mover: Mover | None = None  # None while the rank is in no group
        self._stopping = False

    def attach(self, runner: Runner, group: Group, mover: Mover, *, eager_waits: bool) -> None:
        """`eager_waits` says that a step outside a graph keeps the host busy until the device has run it."""
        self._read_inbox()  # a stop or a migration that was meant for the last group must not reach this one
        self.runner, self.group = runner, group
        self.background_task = self._mover = mover
        self.eager_waits = eager_waits
        self._sampler = Sampler(runner)
        self._lockstep = Lockstep(self.scheduler, runner, group, self.totals)
        self._stopping = False
        self.phase = Phase(self.step, "idle", time.monotonic())

    def detach(self) -> None:
        """Let go of the group, and take back every step that is not known to have run with all its ranks."""
        if self._mover is None:
            return
        unconfirmed, self._in_flight = self._in_flight.chunks, InFlight()
        self.scheduler.rewind(unconfirmed)
        del self.runner, self.group, self._sampler, self._lockstep
        self.background_task = self._mover = None
        self.step += 2  # beyond any step that a late call from an old peer can wake

    @torch.inference_mode()
    def run(self, outbox: Outbox) -> None:
        """Until the ranks agree to stop. Raises PeerLost when the group breaks."""
        self._outbox = outbox
        try:
            self._sleep()
            while True:
                with profile_range("step"):
                    outcome = self._run_step()
                if outcome == "stopped":
                    return
                self.step += 1
                if outcome == "idle":
                    self._sleep()
        finally:
            self._publish()  # the outputs of steps that ended well before a peer was lost

    def _run_step(self) -> Literal["busy", "idle", "stopped"]:
        """Schedule, agree with the group, launch the forward pass, collect the step before, and sample.

        The device is still running the step before when this begins. Its tokens are collected only once this step's
        forward pass is queued behind it, so the device has work while the host has its turn.
        """
        in_flight = self._in_flight

        with self._phase("schedule"):
            self._read_inbox()
            chunks = self._schedule()
            in_flight.add(chunks)

        with self._phase("agree"):
            plan, stop, background_votes = self._lockstep.agree(
                self.step, chunks, stop=self._stopping, background_vote=self._background_vote()
            )
        if stop:
            self._collect()
            self._publish()
            return "stopped"

        if self.background_task and any(background_votes):
            with self._phase("background"):
                self.background_task.run(self.step, background_votes)

        if not plan.rounds:  # no rank has a token to run
            self._collect()
            self._publish()
            return "busy" if any(background_votes) else "idle"

        # Collect early if the tokens are here already, or if they would be held up for the whole forward pass.
        blocking = self.eager_waits and not plan.graph
        if in_flight.samples and (blocking or in_flight.samples.ready()):
            self._collect()
        # Publishing sets Ray's threads to work, and while they run, each call into torch waits for the GIL. So with a
        # graph, which is launched in no time, outputs are published only when the host has nothing else to do.
        if not plan.graph:
            self._publish()

        with self._phase("forward"):
            if blocking:
                self._requests.start_masks([chunk.sequence for chunk in chunks if chunk.samples])
            result, last_rows = self._forward(chunks, plan)

        if plan.graph and not self._pacer.holds(time.monotonic()):
            self._publish()
        self._collect()  # before sampling, because grammars need the previous token
        if not plan.graph:
            self._publish()

        with self._phase("sample"):
            self._sampler.score_prompts(result, chunks)
            self.runner.finish(result)
            self._sample(chunks, result, last_rows, masks_started=blocking)
        if blocking and in_flight.samples and result.hidden.is_cpu:  # a GPU is still at work, which hides the next vote
            self._collect()
            self._publish()

        self.totals = self._lockstep.count(self.totals)
        return "busy"

    def _schedule(self) -> list[Chunk]:
        return self._lockstep.schedule()

    def _forward(self, chunks: list[Chunk], plan: StepPlan) -> tuple[Result, LastRows | None]:
        result = self.runner.forward(chunks, self.group.rank, plan)
        return result, self._sampler.last_rows(result, chunks) if any(chunk.samples for chunk in chunks) else None

    def _sample(self, chunks: list[Chunk], result: Result, last_rows: LastRows | None, *, masks_started: bool) -> None:
        if last_rows is not None:
            sampling = [chunk for chunk in chunks if chunk.samples]
            masks = self._requests.masks([chunk.sequence for chunk in sampling], started=masks_started)
            self._in_flight.expect(self._sampler.sample(*last_rows, sampling, masks))
        elif result.hidden.is_cpu:  # on a CPU, a forward pass that has returned has ended well
            self._in_flight.confirm_all()

    def _background_vote(self) -> int:
        return self.background_task.vote() if self.background_task else 0

    def _collect(self) -> None:
        """Wait for the tokens in flight, if there are any, and give them to their requests."""
        samples = self._in_flight.samples
        if samples is None:
            return
        with self._phase("collect"):
            waits = not samples.ready()
            if samples.arrived is not None:
                samples.arrived.synchronize()
            self._pacer.collected(time.monotonic(), waited=waits)
            self.runner.transport.check()  # a lost peer must end the rank, not fail its requests
            self._accept(samples)
            self._in_flight.confirm_sampled()

    def _accept(self, samples: Samples) -> None:
        self._requests.accept(samples)

    def _publish(self) -> None:
        with profile_range("publish"):
            if outputs := self._requests.take_outputs():
                self._pacer.published(time.monotonic())
            self._outbox.publish(Report(outputs, self.scheduler.load))

    def _sleep(self) -> None:
        """Until some rank has work. That rank wakes the others."""
        with self._phase("idle"):
            while not (self.scheduler.running or self.scheduler.waiting or self._stopping or self._background_vote()):
                self.group.check()
                if self.inbox.wait(self.step):
                    return
                self._read_inbox()
                self._publish()
            self._outbox.wake_peers(self.step)

    def _read_inbox(self) -> None:
        for message in self.inbox.take():
            match message:
                case Submit(requests):
                    self._requests.add(requests)
                case Abort(ids):
                    self._requests.remove(ids)
                case GrammarCompiled(requests, matchers):
                    self._requests.add_compiled(requests, matchers)
                case Stop():
                    self._stopping = True
                case Query():
                    try:
                        message.reply.set_result(self._answer(message))
                    except Exception as error:
                        message.reply.set_exception(error)

    def _answer(self, query: Query) -> object:
        if isinstance(query, Inspect):
            return query.function(self)
        if self._mover is None:
            raise RuntimeError("the rank has left the group that was asked")
        match query:
            case ReadExpertLoad():
                return self.step, self._mover.read_load()
            case ReadMoverState():
                return self._mover.state
            case ProposeMigration(migration):
                self._mover.propose(migration)
                return None
        raise TypeError(f"the engine has no answer to {query}")

    def _phase(self, name: str) -> AbstractContextManager[object]:
        """A profiler range. The heartbeat shows this phase until the next one begins."""
        self.phase = Phase(self.step, name, time.monotonic())
        return profile_range(name)
