"""One rank's part of a step, ordered so that the device has work while the host collects the step before."""

from collections.abc import Callable

from moray.engine.requests import Requests
from moray.engine.runner import Runner
from moray.engine.sampler import Sampler, Samples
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

    def execute(self, chunks: list[Chunk], plan: StepPlan, rank: int, *, waits: bool) -> None:
        """Collective. `waits` says that the step keeps the host busy until the device has run it."""
        if self._pending and (waits or self._pending.ready()):
            self.deliver()
        self._enter("forward")
        hidden = self.runner.forward(chunks, plan.rows[rank], plan)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        logits = self._sampler.last_logits(hidden, chunks) if sequences else None
        self.deliver()  # penalties and grammars need the previous token
        self._enter("sample")
        self._sampler.score_prompts(hidden, chunks)
        if logits is not None:
            self._pending = self._sampler.sample(logits, sequences, self._requests.masks(sequences))
            if waits:
                self.deliver()

    def deliver(self) -> None:
        """Wait for the step in flight, if there is one, and hand its tokens to the requests."""
        if self._pending:
            self._enter("collect")
            if self._pending.arrived is not None:
                self._pending.arrived.synchronize()
            self.runner.transport.check()  # a lost peer must end the rank, not fail its requests
            self._requests.accept(self._pending)
            self._pending = None
        self._publish()

    def discard(self) -> None:
        """Forget the step in flight, whose tokens may have been computed without a peer."""
        self._pending = None
