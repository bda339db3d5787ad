"""The transport of a group of one."""

from collections.abc import Callable

from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes, TokenMajor
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.grouping import group_by_slot, sum_in_routing_order
from moray.moe.transports.wire import Wire
from moray.quant.tensor import QuantTensor

Handle = tuple[Tensor, Routes] | None


class Local(Transport):
    def __init__(self, wire: Wire | None = None) -> None:
        """With a wire, tokens are rounded and laid out just as they would be in a larger group."""
        self.wire = wire

    @classmethod
    def from_spec(cls, spec: TransportSpec, group: Group) -> "Local":
        return cls(Wire(spec, group.device))

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Handle]]:
        rows = self.wire.assemble(self.wire.encode(x, scale), scale) if self.wire else QuantTensor.plain(x)
        batch = TokenMajor(rows, routes.slots, routes.weights)
        if self.wire is None or self.wire.spec.layout is BatchLayout.TOKEN_MAJOR:
            return lambda: (batch, None)
        grouped, lines = group_by_slot(batch, self.wire, scale)
        return lambda: (grouped, (lines, routes))

    def combine(self, y: Tensor, handle: Handle) -> Callable[[], Tensor]:
        return lambda: y if handle is None else sum_in_routing_order(y.flatten(0, 1), *handle)
