"""The transport of the warm-up, which runs before the ranks have met."""

from collections.abc import Callable

from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, ExpertMajor, Routes, TokenMajor
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.wire import Wire, as_bytes


class DummyTransport(Transport):
    """Hands the experts the largest batch that the real transport could, in its format and layout."""

    def __init__(self, spec: TransportSpec, senders: int, ranks: int) -> None:
        """`senders` of the group's `ranks` send all their rows here. Expert-major buffers have room for all."""
        self.spec, self.senders, self.ranks = spec, senders, ranks

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Tensor]]:
        spec, wire = self.spec, Wire(self.spec, x.device)
        parts = wire.encode(x, scale)
        batch = None
        if spec.layout is BatchLayout.EXPERT_MAJOR or plan.fullest <= spec.small_steps:
            room = wire.empty(spec.slots, self.ranks * (spec.small_steps or spec.capacity))
            used = min(len(x), 1)  # rows in each slot
            for target, part in zip(room, parts, strict=True):
                as_bytes(target)[:, :used] = as_bytes(part)[:1]
            batch = ExpertMajor(wire.assemble(room, scale), routes.slots.new_full((spec.slots,), used))

        def receive() -> tuple[Batch, Tensor]:
            if batch is not None:
                return batch, x
            slots, weights, *rows = (part.repeat(self.senders, 1) for part in (routes.slots, routes.weights, *parts))
            return TokenMajor(wire.assemble(rows, scale), slots % spec.slots, weights), x

        return receive

    def combine(self, y: Tensor, handle: Tensor) -> Callable[[], Tensor]:
        return handle.clone
