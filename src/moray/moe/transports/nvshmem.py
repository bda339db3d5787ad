"""Our own transport: kernels that write straight into the memory of peers, which NVSHMEM maps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moray.comm import ipc
from moray.comm.group import Group, PeerLost
from moray.errors import MorayError
from moray.kernels.moe.exchange import WIDTH_GRAIN, Exchange, ExchangeShape, RoundTrip
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, ExpertMajor, Routes, TokenMajor
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec, padded, round_up
from moray.moe.transports.wire import Wire, resize_rows


class PeerMemory(Transport):
    """Over any heaps that this process can address: one for each rank, of `heap_bytes` zeros.

    Small steps go expert-major, which spares the experts two kernels. Large ones go token-major if the wire allows,
    since such a batch needs no room for every token in every slot.
    """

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
    ) -> Callable[[], tuple[Batch, RoundTrip]]:
        self.check()
        spec, tokens, rows = self.spec, max(*plan.rows, 1), max(sum(plan.rows), 1)
        if len(x) > tokens or tokens > spec.most_sent or x.dtype != torch.bfloat16:
            raise ValueError(f"{len(x)} {x.dtype} rows do not fit {plan.rows} and {spec.most_sent} in bfloat16")
        slots, weights = routes.slots.contiguous(), routes.weights.contiguous()
        if spec.layout is BatchLayout.TOKEN_MAJOR and plan.fullest > spec.small_steps:
            filled = slots.new_empty(rows, spec.top_k), weights.new_empty(rows, spec.top_k)
            trip = RoundTrip(slots, weights, tokens, rows, *filled)
        else:
            trip = RoundTrip(slots, weights, tokens, rows, slots.new_empty(spec.slots), None)
        self.exchange.send_tokens(trip, padded(x, self.wide.spec.hidden), self.wire.shared_scale(scale))

        def receive() -> tuple[Batch, RoundTrip]:
            parts = self.wide.empty(spec.slots, rows) if trip.batch_weights is None else self.wide.empty(rows)
            self.exchange.receive_tokens(trip, parts)
            if self.wide.spec.hidden != spec.hidden:
                parts = [
                    _resized(part, trip, like.shape[1]) for part, like in zip(parts, self.wire.empty(0), strict=True)
                ]
            arrived = self.wire.assemble(parts, scale)
            if trip.batch_weights is None:
                return ExpertMajor(arrived, trip.counts, rows * spec.top_k), trip
            return TokenMajor(arrived, trip.counts, trip.batch_weights, self.exchange.arrived), trip

        return receive

    def combine(self, y: Tensor, handle: RoundTrip) -> Callable[[], Tensor]:
        self.exchange.send_results(handle, _resized(y, handle, self.wide.spec.hidden))
        return lambda: self.exchange.receive_results(handle)[:, : self.spec.hidden].contiguous()

    def abort(self) -> None:
        self.exchange.abort()

    def check(self) -> None:
        if self.exchange.aborted:
            raise PeerLost("the group was called off")
        if missed := self.exchange.missed():
            rank, phase = missed
            raise PeerLost(f"rank {rank} was silent for {self.spec.timeout:g} s in {phase}")


def _resized(rows: Tensor, trip: RoundTrip, width: int) -> Tensor:
    if trip.batch_weights is None:
        return resize_rows(rows, trip.counts, width)
    return padded(rows[:, :width], width)


class Nvshmem(PeerMemory):
    """NVSHMEM starts once in a process, and nothing can abort that. So later groups map their heaps by CUDA IPC."""

    def __init__(self, spec: TransportSpec, group: Group) -> None:
        from moray.moe.transports import symmetric

        self.reserved_bytes = self.heap_bytes(spec, group.size, group.device)
        is_later = spec.streams_wait or symmetric.has_joined()
        self._held = group.shared_memory.enter_context(ExitStack())
        if any(later for (later,) in group.share([is_later])):
            heaps = _map_by_ipc(group, self.reserved_bytes, self._held)
        else:
            heaps = symmetric.map_heaps(group, self.reserved_bytes)
        if heaps is None:
            raise MorayError(
                "--all2all-backend nvshmem needs ranks that can map each other's memory, as on one NVLink node. "
                "Lower --expert-parallel-size, or use alltoall or DeepEP"
            )
        super().__init__(spec, group.rank, heaps)

    def close(self) -> None:
        """NVSHMEM's own heap stays, since freeing it would wait for the lost peer."""
        self._held.close()


def _map_by_ipc(group: Group, size: int, held: ExitStack) -> list[Tensor] | None:
    """As `symmetric.map_heaps`. Closing `held` gives back what this has taken, even if it failed."""
    mine = ipc.allocate(size, group.device)
    held.callback(ipc.free, mine)
    mine.zero_()[:1].cpu()  # done before any peer writes
    blocks: list[Any] = [None] * group.size
    group.call(dist.all_gather_object, blocks, ipc.share(mine.untyped_storage()), group=group.host)

    def map_peer(block: ipc.SharedBlock) -> Tensor:
        heap = ipc.map_block(block, group.device)
        held.callback(ipc.unmap, heap)
        return heap

    try:
        heaps = [mine if peer == group.rank else map_peer(block) for peer, block in enumerate(blocks)]
    except RuntimeError:  # a peer that has just been lost fails the next collective
        heaps = []
    return heaps if all(mapped for (mapped,) in group.share([len(heaps)])) else None
