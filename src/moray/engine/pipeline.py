"""One rank's part of a step, ordered so that the device has work while the host collects the step before."""

from collections.abc import Callable

from moray.engine.requests import Requests
from moray.engine.runner.runner import Runner
from moray.engine.sampling.sampler import Sampler, Samples
from moray.messages.plan import StepPlan
from moray.scheduler.sequence import Chunk


class Pipeline:
    def __init__(
        self, runner: Runner, requests: Requests, enter: Callable[[str], object], publish: Callable[[], None]
    ) -> None:
        """`enter` is told each phase's name, and `publish` is called whenever the requests may have new outputs."""
        self.runner, self._requests, self._enter, self._publish = runner, requests, enter, publish
        self._sampler = Sampler(runner.decoder, runner.sampled)
        self._pending: Samples | None = None
        self._unproven: list[Chunk] = []  # of the steps that are not yet known to have ended well
        self._proves = 0  # how many of them the pending samples vouch for

    def execute(self, chunks: list[Chunk], plan: StepPlan, rank: int, *, waits: bool) -> None:
        """Collective. `waits` says that the step keeps the host busy until the device has run it."""
        self._unproven += chunks
        if self._pending and (waits or self._pending.ready()):
            self._collect()
        # Publishing sets Ray's threads to work, and while they run, each call into torch waits for the interpreter.
        # A graph is launched in no time, so around one, outputs wait until the host has nothing else to do.
        if not plan.graph:
            self._publish()
        self._enter("forward")
        result = self.runner.forward(chunks, rank, plan)
        sampling = [chunk for chunk in chunks if chunk.samples]
        last = self._sampler.last_rows(result, chunks) if sampling else None
        if plan.graph:
            self._publish()
        self._collect()  # penalties and grammars need the previous token
        if not plan.graph:
            self._publish()
        self._enter("sample")
        self._sampler.score_prompts(result.hidden, chunks)
        if last is not None:
            masks = self._requests.masks([chunk.sequence for chunk in sampling])
            self._pending, self._proves = self._sampler.sample(*last, sampling, masks), len(self._unproven)
            if waits:
                self.deliver()
        elif result.hidden.is_cpu:
            self._unproven.clear()

    def deliver(self) -> None:
        """Wait for the step in flight, if there is one, and publish every output."""
        self._collect()
        self._publish()

    def _collect(self) -> None:
        if self._pending:
            self._enter("collect")
            if self._pending.arrived is not None:
                self._pending.arrived.synchronize()
            self.runner.transport.check()  # a lost peer must end the rank, not fail its requests
            self._requests.accept(self._pending)
            self._pending = None
            del self._unproven[: self._proves]

    def discard(self) -> list[Chunk]:
        """Forget the steps that may have been computed without a peer, and give their chunks, to be run again."""
        chunks, self._unproven, self._pending = self._unproven, [], None
        return chunks
