"""The transport of a group of one."""

from collections.abc import Callable

from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.quant.tensor import QuantTensor


class Local:
    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, None]]:
        return lambda: (TokenMajor(QuantTensor.plain(x), routes.slots, routes.weights), None)

    def combine(self, y: Tensor, handle: None) -> Callable[[], Tensor]:
        return lambda: y
