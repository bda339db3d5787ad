"""Every token to every rank by all-gather, and the partial sums back by reduce-scatter."""

from collections.abc import Callable

from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import Transport, TransportSpec, padded
from moray.moe.transports.wire import Wire


class Naive(Transport):
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.group, self.wire = group, Wire(spec, group.device)

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[TokenMajor, int]]:
        rows = self.wire.pack(x, routes, scale)
        gathered, work = self.group.all_gather(padded(rows, rows.shape[1], max(plan.rows), 0xFF))  # as int32, slot -1

        def receive() -> tuple[TokenMajor, int]:
            work.wait()
            return self.wire.unpack(gathered, self.group.rank, scale), len(x)

        return receive

    def combine(self, y: Tensor, handle: int) -> Callable[[], Tensor]:
        summed, work = self.group.reduce_scatter(y)

        def receive() -> Tensor:
            work.wait()
            return summed[:handle]

        return receive

    def check(self) -> None:
        self.group.check()
