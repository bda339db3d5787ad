"""The MoE layer: route, dispatch, run the local experts, combine."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from moray.kernels.profiling import profile_range
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes
from moray.moe.experts.base import Experts
from moray.moe.routing import Router
from moray.moe.transports.base import Transport

Stages = Generator[None, None, Tensor]
Meanwhile = Callable[[], None] | None


def take_turns(passes: list[Stages]) -> list[Tensor]:
    """Run each to its next send, in turn, until all have ended."""
    results: dict[int, Tensor] = {}
    while len(results) < len(passes):
        for index, stages in enumerate(passes):
            if index not in results:
                try:
                    next(stages)
                except StopIteration as end:
                    results[index] = end.value
    return [results[index] for index in range(len(passes))]


class Detour(Transport):
    """In a transport's place, it takes over all that follows the routing."""

    def __init__(self, stages: Callable[["MoeLayer", Tensor, Routes, Meanwhile], Stages]) -> None:
        self.stages = stages


@dataclass(frozen=True)
class MoeLayer:
    router: Router
    experts: Experts
    input_scale: Tensor | None = None
    """A calibrated scale for tokens that travel as per-tensor FP8 or NVFP4."""

    def __call__(self, x: Tensor, real_rows: Tensor, transport: Transport, plan: StepPlan) -> Tensor:
        return take_turns([self.stages(x, real_rows, transport, plan)])[0]

    def stages(
        self, x: Tensor, real_rows: Tensor, transport: Transport, plan: StepPlan, meanwhile: Meanwhile = None,
        ids: Tensor | None = None,
    ) -> Stages:  # fmt: skip
        """The same, with a pause after each send, in which the caller can run another batch.

        `meanwhile` is called once, while the first tokens are on their way. `ids` are for the router.
        """
        with profile_range("route"):
            routes = self.router(x, real_rows, ids)
        if isinstance(transport, Detour):
            return (yield from transport.stages(self, x, routes, meanwhile))
        return (yield from self.exchange(x, routes, transport, plan, meanwhile))

    def exchange(
        self, x: Tensor, routes: Routes, transport: Transport, plan: StepPlan, meanwhile: Meanwhile = None
    ) -> Stages:
        """The stages after the routing."""
        if plan.rounds <= 1:
            return (yield from self._round(x, routes, transport, plan, meanwhile))
        parts = []
        for index in range(plan.rounds):
            span = slice(index * plan.capacity, (index + 1) * plan.capacity)
            share = Routes(routes.slots[span], routes.weights[span])
            parts.append((yield from self._round(x[span], share, transport, plan.round(index), meanwhile)))
            meanwhile = None
        return torch.cat(parts)

    def _round(self, x: Tensor, routes: Routes, transport: Transport, plan: StepPlan, meanwhile: Meanwhile) -> Stages:
        with profile_range("dispatch"):
            receive_tokens = transport.dispatch(x, routes, plan, self.input_scale)
        if meanwhile:
            meanwhile()
        yield
        with profile_range("dispatch"):
            batch, handle = receive_tokens()
        with profile_range("experts"):
            expert_output = self.experts.forward(batch)
        with profile_range("combine"):
            receive_results = transport.combine(expert_output, handle)
        del expert_output, batch, receive_tokens  # so that the other micro-batch can have their memory
        yield
        with profile_range("combine"):
            return receive_results()
