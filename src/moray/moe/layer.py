"""The MoE layer: route, dispatch, run the local experts, combine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Routes
from moray.moe.experts.base import Experts
from moray.moe.routing import Router
from moray.moe.transports.base import Transport


@dataclass(frozen=True)
class MoeLayer:
    router: Router
    experts: Experts

    def __call__(self, x: Tensor, real_rows: Tensor, transport: Transport, plan: StepPlan) -> Tensor:
        routes = self.router(x, real_rows)
        if plan.rounds == 1:
            return self._round(x, routes, transport, plan)
        parts = []
        for index in range(plan.rounds):
            span = slice(index * plan.capacity, (index + 1) * plan.capacity)
            share = Routes(routes.slots[span], routes.weights[span])
            parts.append(self._round(x[span], share, transport, plan.round(index)))
        return torch.cat(parts)

    def _round(self, x: Tensor, routes: Routes, transport: Transport, plan: StepPlan) -> Tensor:
        batch, handle = transport.dispatch(x, routes, plan)()
        return transport.combine(self.experts.forward(batch), handle)()
