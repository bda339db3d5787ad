"""Every token to every rank by all-gather, and the partial sums back by reduce-scatter."""

from collections.abc import Callable

import torch
from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec, pack_rows, unpack_rows


class Naive:
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.group = spec, group

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, int]]:
        rows = pack_rows(x, routes)
        if padding := max(plan.rows) - len(x):
            rows = torch.nn.functional.pad(rows, (0, 0, 0, padding), value=0xFF)  # as int32, slot -1
        gathered, work = self.group.all_gather(rows)

        def receive() -> tuple[TokenMajor, int]:
            work.wait()
            return unpack_rows(gathered, self.spec, self.group.rank), len(x)

        return receive

    def combine(self, y: Tensor, handle: int) -> Callable[[], Tensor]:
        summed, work = self.group.reduce_scatter(y)

        def receive() -> Tensor:
            work.wait()
            return summed[:handle]

        return receive
