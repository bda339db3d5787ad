"""For models whose one router weight scales the expert's input, which an expert-major batch could not express."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes
from moray.moe.transports.base import Transport


class WeightedBySender(Transport):
    """Applies the weight before it sends, and routes with a weight of one."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.reserved_bytes = transport, transport.reserved_bytes

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Any]]:
        unweighted = Routes(routes.slots, torch.ones_like(routes.weights))
        return self.transport.dispatch((x * routes.weights).to(x.dtype), unweighted, plan, scale)

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        return self.transport.combine(y, handle)

    def before_replay(self) -> None:
        self.transport.before_replay()

    def check(self) -> None:
        self.transport.check()

    def abort(self) -> None:
        self.transport.abort()

    def close(self) -> None:
        self.transport.close()
