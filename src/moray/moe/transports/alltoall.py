"""Each token once to each rank that holds any of its experts, over Gloo or NCCL."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec, pack_rows, unpack_rows


class Handle(NamedTuple):
    tokens: int
    order: Tensor  # the token in each row sent
    send: list[int]
    receive: list[int]


class AllToAll:
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.group = spec, group

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, Handle]]:
        handle = self._fixed(x) if plan.graph else self._counted(routes)
        arrived, work = self.group.all_to_all(pack_rows(x, routes)[handle.order], handle.send, handle.receive)

        def receive() -> tuple[TokenMajor, Handle]:
            work.wait()
            return unpack_rows(arrived, self.spec, self.group.rank), handle

        return receive

    def combine(self, y: Tensor, handle: Handle) -> Callable[[], Tensor]:
        returned, work = self.group.all_to_all(y, handle.receive, handle.send)

        def receive() -> Tensor:
            work.wait()
            out = torch.zeros(handle.tokens, self.spec.hidden, device=y.device)
            return out.index_add_(0, handle.order, returned.float()).to(y.dtype)

        return receive

    def _counted(self, routes: Routes) -> Handle:
        """The host must know the counts, so this waits for the device."""
        ranks = torch.arange(self.group.size, device=routes.slots.device)
        wanted = (routes.slots // self.spec.slots == ranks[:, None, None]).any(2)  # [ranks, tokens]
        send, ones = wanted.sum(1), [1] * self.group.size
        receive, work = self.group.all_to_all(send, ones, ones)
        work.wait()
        return Handle(len(routes.slots), wanted.nonzero()[:, 1], send.tolist(), receive.tolist())

    def _fixed(self, x: Tensor) -> Handle:
        """A graph cannot wait for counts, so its few tokens go to every rank."""
        counts = [len(x)] * self.group.size
        return Handle(len(x), torch.arange(len(x), device=x.device).repeat(self.group.size), counts, counts)
