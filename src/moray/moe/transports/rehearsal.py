"""The transport of the warm-up, which runs before the ranks have met."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec
from moray.quant.tensor import QuantTensor


@dataclass(frozen=True)
class Rehearsal:
    """Hands the experts as many rows as a whole group would send, all of them for this rank."""

    spec: TransportSpec
    ranks: int

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, int]]:
        x, slots, weights = (part.repeat(self.ranks, 1) for part in (x, routes.slots % self.spec.slots, routes.weights))
        return lambda: (TokenMajor(QuantTensor.plain(x), slots, weights), len(routes.slots))

    def combine(self, y: Tensor, handle: int) -> Callable[[], Tensor]:
        return lambda: y[:handle]
