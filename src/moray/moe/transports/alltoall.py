"""Each token once to each rank that holds any of its experts, over Gloo or NCCL, delivered in either layout.

The host waits for the counts in every layer, so that no row travels in vain. A graph cannot wait: in one, which only
small steps take, every row goes to every rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.grouping import group_by_slot, sum_in_routing_order
from moray.moe.transports.wire import Wire


class Counts(NamedTuple):
    """Rows for and from each rank."""

    send: list[int]
    receive: list[int]


class Handle(NamedTuple):
    routes: Routes
    order: Tensor  # the token in each row sent
    tokens: Counts
    pairs: Counts | None  # of tokens and choices; None in a graph, where every choice of every row comes back
    places: Tensor | None = None  # expert-major: [rows received, top_k] rows of the batch, -1 for other ranks'


class AllToAll(Transport):
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.group, self.wire = spec, group, Wire(spec, group.device)
        self._ranks = torch.arange(group.size, device=group.device)[:, None, None]

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Handle]]:
        handle = self._fixed(routes) if plan.graph else self._counted(routes)
        arrived, work = self.group.all_to_all(self.wire.pack(x, routes, scale)[handle.order], *handle.tokens)

        def receive() -> tuple[Batch, Handle]:
            work.wait()
            batch = self.wire.unpack(arrived, self.group.rank, scale)
            if self.spec.layout is BatchLayout.TOKEN_MAJOR:
                return batch, handle
            grouped, places = group_by_slot(batch, self.wire, scale)
            return grouped, handle._replace(places=places)

        return receive

    def combine(self, y: Tensor, handle: Handle) -> Callable[[], Tensor]:
        if handle.places is not None:
            return self._combine_pairs(y.flatten(0, 1), handle.places.flatten(), handle)
        returned, work = self.group.all_to_all(y, handle.tokens.receive, handle.tokens.send)

        def receive() -> Tensor:
            work.wait()
            out = torch.zeros(len(handle.routes.slots), self.spec.hidden, device=y.device)
            return out.index_add_(0, handle.order, returned.float()).to(y.dtype)

        return receive

    def check(self) -> None:
        self.group.check()

    def _counted(self, routes: Routes) -> Handle:
        """The host must know the counts, so this waits for the device."""
        pairs = routes.slots // self.spec.slots == self._ranks  # [ranks, tokens, top_k]
        wanted = pairs.any(2)  # [ranks, tokens]
        send = torch.stack([wanted.sum(1), pairs.sum((1, 2))], 1)  # [ranks, tokens and pairs]
        one_row_each = [1] * self.group.size
        receive, work = self.group.all_to_all(send, one_row_each, one_row_each)
        work.wait()
        both = torch.stack([send.T, receive.T], 1).tolist()  # in one copy to the host
        token_counts, pair_counts = Counts(*both[0]), Counts(*both[1])
        return Handle(routes, wanted.nonzero_static(size=sum(token_counts.send))[:, 1], token_counts, pair_counts)

    def _fixed(self, routes: Routes) -> Handle:
        tokens, ranks = len(routes.slots), self.group.size
        order = torch.arange(tokens, device=routes.slots.device).repeat(ranks)
        return Handle(routes, order, Counts([tokens] * ranks, [tokens] * ranks), None)

    def _combine_pairs(self, y: Tensor, places: Tensor, handle: Handle) -> Callable[[], Tensor]:
        """Each expert's result returns unweighted, so the sum does not depend on where the experts live."""
        slots = handle.routes.slots
        owners, pairs = (slots // self.spec.slots).flatten(), slots.numel()
        if handle.pairs is None:
            counts = Counts([pairs] * self.group.size, [pairs] * self.group.size)
            lines = owners * pairs + torch.arange(pairs, device=y.device)
        else:
            counts = handle.pairs
            places = places[(places >= 0).nonzero_static(size=sum(counts.receive))[:, 0]]
            # Results return sorted by owner. Padding (owner -1) sorts first, and has none.
            lines = owners.argsort(stable=True).argsort() - (pairs - sum(counts.send))
        returned, work = self.group.all_to_all(y[places], counts.receive, counts.send)

        def receive() -> Tensor:
            work.wait()
            return sum_in_routing_order(returned, lines.view(slots.shape), handle.routes)

        return receive
