"""Our own transport: kernels that write straight into the memory of peers, which NVSHMEM maps."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moray.comm.group import Group, PeerLost
from moray.errors import MorayError
from moray.kernels.moe.exchange import WIDTH_GRAIN, Exchange, ExchangeShape
from moray.messages.plan import StepPlan
from moray.moe.batch import ExpertMajor, Routes
from moray.moe.transports.base import Transport, TransportSpec, padded, round_up
from moray.moe.transports.wire import Wire, resize_rows


class PeerMemory(Transport):
    """Over any heaps that this process can address: one for each rank, of `heap_bytes` zeros."""

    def __init__(self, spec: TransportSpec, rank: int, heaps: Sequence[Tensor], sharers: int = 1) -> None:
        """`sharers` ranks of this process run at once on the card, and must leave room for one another."""
        self.spec, self.ranks = spec, len(heaps)
        shape = self._shape(spec, len(heaps))
        self.wire = Wire(spec, heaps[rank].device)
        self.wide = Wire(replace(spec, hidden=shape.width), heaps[rank].device)
        self.exchange = Exchange(shape, rank, heaps, spec.timeout, sharers)

    @staticmethod
    def _shape(spec: TransportSpec, ranks: int) -> ExchangeShape:
        return ExchangeShape(
            ranks, spec.slots, spec.top_k, spec.most_sent, round_up(spec.hidden, WIDTH_GRAIN), spec.format
        )

    @classmethod
    def heap_bytes(cls, spec: TransportSpec, ranks: int, device: torch.device) -> int:
        return Exchange.heap_bytes(cls._shape(spec, ranks), device)

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[ExpertMajor, tuple[Routes, Tensor, int]]]:
        self.check()
        tokens = max(*plan.rows, 1)
        if len(x) > tokens or tokens > self.spec.most_sent or x.dtype != torch.bfloat16:
            raise ValueError(f"{len(x)} {x.dtype} rows do not fit {plan.rows} and {self.spec.most_sent} in bfloat16")
        counts = routes.slots.new_empty(self.spec.slots)
        wide = padded(x, self.wide.spec.hidden)
        self.exchange.send_tokens(wide, routes.slots.contiguous(), self.wire.shared_scale(scale), counts, tokens)

        def receive() -> tuple[ExpertMajor, tuple[Routes, Tensor, int]]:
            parts = self.wide.empty(self.spec.slots, max(sum(plan.rows), 1))
            self.exchange.receive_tokens(parts, counts, tokens)
            if self.wide.spec.hidden != self.spec.hidden:
                widths = [part.shape[1] for part in self.wire.empty(0)]
                parts = [resize_rows(part, counts, width) for part, width in zip(parts, widths, strict=True)]
            batch = ExpertMajor(self.wire.assemble(parts, scale), counts, sum(plan.rows) * self.spec.top_k)
            return batch, (routes, counts, tokens)

        return receive

    def combine(self, y: Tensor, handle: tuple[Routes, Tensor, int]) -> Callable[[], Tensor]:
        routes, counts, tokens = handle
        self.exchange.send_results(resize_rows(y, counts, self.wide.spec.hidden), tokens)

        def receive() -> Tensor:
            out = self.exchange.receive_results(routes.slots.contiguous(), routes.weights.contiguous())
            return out[:, : self.spec.hidden].contiguous()

        return receive

    def check(self) -> None:
        if missed := self.exchange.missed():
            rank, phase = missed
            raise PeerLost(f"rank {rank} was silent for {self.spec.timeout:g} s in {phase}")


class Nvshmem(PeerMemory):
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        from moray.moe.transports.symmetric import map_heaps

        self.reserved_bytes = self.heap_bytes(spec, group.size, group.device)
        heaps = map_heaps(group, self.reserved_bytes)
        if heaps is None:
            raise MorayError(
                "--all2all-backend nvshmem needs ranks that can map each other's memory, as on one NVLink node. "
                "Lower --expert-parallel-size, or use alltoall or DeepEP"
            )
        super().__init__(spec, group.rank, heaps)
