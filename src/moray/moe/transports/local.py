"""The transport of a group of one."""

from collections.abc import Callable

from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import Transport
from moray.moe.transports.wire import Wire
from moray.quant.tensor import QuantTensor


class Local(Transport):
    def __init__(self, wire: Wire | None = None) -> None:
        """With a wire, tokens are rounded just as they would be in a larger group."""
        self.wire = wire

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[TokenMajor, None]]:
        rows = self.wire.assemble(self.wire.encode(x, scale), scale) if self.wire else QuantTensor.plain(x)
        return lambda: (TokenMajor(rows, routes.slots, routes.weights), None)

    def combine(self, y: Tensor, handle: None) -> Callable[[], Tensor]:
        return lambda: y
