"""The adapter for DeepEP: its high-throughput kernels, its low-latency kernels, and the two over one buffer."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import deep_ep
import torch
from torch import Tensor

from moray.comm.group import Group
from moray.kernels.moe.swizzle import unswizzle
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, ExpertMajor, Routes, TokenMajor
from moray.moe.table import DEEPEP_NODE_RANKS
from moray.moe.transports.base import Transport, TransportSpec, padded, round_up
from moray.moe.transports.wire import Wire, as_bytes, resize_rows
from moray.quant.tensor import Format

LOW_LATENCY_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
ID_TYPE = getattr(deep_ep, "topk_idx_t", torch.int64)


class BufferNeeds(NamedTuple):
    """What one kind of kernels asks of the buffer."""

    nvlink_bytes: int
    rdma_bytes: int
    queue_pairs: int
    low_latency: bool


def _buffer(group: Group, *needs: BufferNeeds) -> Any:
    """One that meets the largest of each need."""
    nvlink_bytes, rdma_bytes, queue_pairs, low_latency = map(max, zip(*needs, strict=True))
    return deep_ep.Buffer(
        group.host,
        num_nvl_bytes=nvlink_bytes,
        num_rdma_bytes=rdma_bytes,
        low_latency_mode=bool(low_latency),
        num_qps_per_rank=queue_pairs,
        explicitly_destroy=True,  # the destructor waits for peers, which hangs once one has died
    )


def _routes(routes: Routes) -> tuple[Tensor, Tensor]:
    """A rank without tokens sends one row that goes nowhere.

    An empty tensor's null pointer would read as "no ids" in the kernel, and the ranks would then disagree about
    the layout of their buffers.
    """
    top_k = routes.slots.shape[1]
    ids = padded(routes.slots, top_k, 1, -1).to(ID_TYPE)
    return ids, padded(routes.weights, top_k, 1)


class DeepEPHighThroughput(Transport):
    def __init__(self, spec: TransportSpec, group: Group, buffer: Any = None) -> None:
        self.spec, self.ranks, self.wire = spec, group.size, Wire(spec, group.device)
        self.width = self._width(spec)
        self.buffer = buffer or _buffer(group, self.needs(spec, group.size))
        self.reserved_bytes = self.buffer.num_nvl_bytes + self.buffer.num_rdma_bytes

    @staticmethod
    def _width(spec: TransportSpec) -> int:
        """The kernels move rows in pieces of 512 bytes."""
        return round_up(spec.hidden, 256 if spec.format is Format.PLAIN else 512)

    @classmethod
    def needs(cls, spec: TransportSpec, ranks: int) -> BufferNeeds:
        row_bytes = cls._width(spec) * spec.dtype.itemsize
        configs = deep_ep.Buffer.get_dispatch_config(ranks), deep_ep.Buffer.get_combine_config(ranks)
        nvlink_bytes = max(config.get_nvl_buffer_size_hint(row_bytes, ranks) for config in configs)
        rdma_bytes = max(config.get_rdma_buffer_size_hint(row_bytes, ranks) for config in configs)
        if ranks <= DEEPEP_NODE_RANKS:
            return BufferNeeds(nvlink_bytes, rdma_bytes=0, queue_pairs=1, low_latency=False)
        return BufferNeeds(nvlink_bytes, rdma_bytes, queue_pairs=deep_ep.Buffer.num_sms, low_latency=False)

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[TokenMajor, Any]]:
        ids, weights = _routes(routes)
        parts = self.wire.encode(x, scale)
        if x.is_cuda and not plan.graph:
            # The host is about to read its count from a word that a graph's replay also writes, if one is still queued.
            torch.cuda.current_stream().synchronize()
        per_rank, per_node, per_slot, in_rank, _ = self.buffer.get_dispatch_layout(ids, self.ranks * self.spec.slots)
        arrived, local, local_weights, _, handle, event = self.buffer.dispatch(
            self._payload(parts),
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_slot,
            topk_idx=ids,
            topk_weights=weights,
            # Room for the worst case spares the wait for the counts, which a graph cannot hold.
            num_worst_tokens=sum(plan.rows) if plan.graph else 0,
            async_finish=not plan.graph,
        )

        def receive() -> tuple[TokenMajor, Any]:
            if not plan.graph:
                event.current_stream_wait()
            wide = arrived if isinstance(arrived, tuple) else (arrived,)
            if self.spec.format is Format.NVFP4:
                wide = arrived.view(torch.uint8).tensor_split([parts[0].shape[1]], 1)
            pairs = zip(wide, parts, strict=False)
            rows = [got.view(sent.dtype)[:, : sent.shape[1]].contiguous() for got, sent in pairs]
            return TokenMajor(self.wire.assemble(rows, scale), local.int(), local_weights), (handle, len(x), plan.graph)

        return receive

    def _payload(self, parts: list[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        """DeepEP takes BF16, or FP8 with a float32 for each 128 values. It only copies them, so any bytes will do."""
        if self.spec.format is Format.NVFP4:  # whose scales would not fit there
            row = torch.cat([as_bytes(part) for part in parts], 1)
            return padded(row, round_up(row.shape[1], 512), 1).view(torch.bfloat16)
        codes = padded(parts[0], self.width, 1)
        if self.spec.format is Format.PLAIN:
            return codes
        scales = as_bytes(parts[1]) if len(parts) > 1 else as_bytes(codes)[:, :1]
        return codes, padded(scales, self.width // 32, 1).view(torch.float32)

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        layout, tokens, graph = handle
        summed, _, event = self.buffer.combine(padded(y, self.width), layout, async_finish=not graph)

        def receive() -> Tensor:
            if not graph:
                event.current_stream_wait()
            out: Tensor = summed[:tokens, : self.spec.hidden]
            return out.contiguous()

        return receive


def low_latency_lacks(format: Format) -> str | None:
    """Why the installed build's low-latency kernels cannot carry this format."""
    offered = inspect.signature(deep_ep.Buffer.low_latency_dispatch).parameters
    if format is Format.NVFP4 and not {"use_nvfp4", "x_global_scale"} <= offered.keys():
        return "this build of DeepEP has no NVFP4 dispatch (the one in the `deepep` extra does)"
    return None


class Sent(NamedTuple):
    tokens: int
    ids: Tensor
    weights: Tensor
    counts: Tensor
    layout: Any


class DeepEPLowLatency(Transport):
    """Its kernels quantise as they send, to FP8 per 128 values or to NVFP4."""

    def __init__(self, spec: TransportSpec, group: Group, buffer: Any = None) -> None:
        self.spec, self.ranks, self.wire = spec, group.size, Wire(spec, group.device)
        self.shape = self._shape(spec, group.size)
        self._hook: Callable[[], None] | None = None  # of the call whose rows have not been received
        self.buffer = buffer or _buffer(group, self.needs(spec, group.size))
        self.reserved_bytes = self.buffer.num_nvl_bytes + self.buffer.num_rdma_bytes

    @staticmethod
    def _shape(spec: TransportSpec, ranks: int) -> tuple[int, int, int]:
        """Tokens from each rank, their width, and the slots of the group.

        The kernel gives each slot's scales whole tiles of 128 rows. DeepEP sizes FP8's without that padding, so with
        any other number of rows the scales land in the wrong slot, or beyond the tensor.
        """
        width = min(width for width in LOW_LATENCY_WIDTHS if width >= spec.hidden)
        return round_up(spec.capacity, 4 if spec.format is Format.PLAIN else 128), width, ranks * spec.slots

    @classmethod
    def needs(cls, spec: TransportSpec, ranks: int) -> BufferNeeds:
        tokens, width, slots = cls._shape(spec, ranks)
        depth = 1 << (2 * tokens + 1).bit_length()  # of the network card's queues, which hold two messages a token
        os.environ["NVSHMEM_QP_DEPTH"] = str(max(depth, int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))))
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, width, ranks, slots)
        return BufferNeeds(0, size, spec.slots, low_latency=True)

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[ExpertMajor, Sent]]:
        tokens, width, slots = self.shape
        ids, weights = _routes(routes)
        shared = self.wire.shared_scale(scale)
        wide = padded(x, width, 1)
        nvfp4 = {} if shared is None else {"use_nvfp4": True, "x_global_scale": shared.reciprocal().view(())}
        self._receive()
        arrived, counts, layout, _, hook = self.buffer.low_latency_dispatch(
            wide, ids, tokens, slots, use_fp8=self.spec.format is Format.FP8_GROUP, return_recv_hook=True, **nvfp4
        )
        self._hook = hook

        # `_keep` holds the kernel's inputs until the results are in.
        def receive(_keep: object = (wide, nvfp4)) -> tuple[ExpertMajor, Sent]:
            self._receive(hook)
            parts = list(arrived) if isinstance(arrived, tuple) else [arrived]
            if nvfp4:  # both come as permuted views
                tiles = parts[1].permute(5, 2, 4, 0, 1, 3).view(torch.float8_e4m3fn)
                parts = [parts[0].permute(2, 0, 1), unswizzle(tiles)]
            parts = [
                resize_rows(part, counts, like.shape[1]) for part, like in zip(parts, self.wire.empty(0), strict=True)
            ]
            batch = ExpertMajor(self.wire.assemble(parts, scale), counts, sum(plan.rows) * self.spec.top_k)
            return batch, Sent(len(x), ids, weights, counts, layout)

        return receive

    def combine(self, y: Tensor, handle: Sent) -> Callable[[], Tensor]:
        wide = resize_rows(y, handle.counts, self.shape[1])
        self._receive()
        summed, _, hook = self.buffer.low_latency_combine(  # a hook costs a second kernel
            wide, handle.ids, handle.weights, handle.layout, return_recv_hook=self.spec.micro_batches
        )
        self._hook = hook

        def receive(_keep: object = wide) -> Tensor:
            self._receive(hook)
            out: Tensor = summed[: handle.tokens, : self.spec.hidden]
            return out.contiguous()

        return receive

    def _receive(self, only: Callable[[], None] | None = None) -> None:
        """A send clears the signals of the call before it, so the other micro-batch's rows must be in by then."""
        if self._hook is not None and only in (None, self._hook):
            hook, self._hook = self._hook, None
            hook()


class DeepEPByStep(Transport):
    """Low latency when no rank exceeds `spec.small_steps`, and high throughput otherwise, for a whole step.

    A process can start NVSHMEM only once, so the two share a buffer.
    """

    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.ranks = spec, group.size
        small = replace(spec, capacity=spec.small_steps)
        self.buffer = _buffer(
            group, DeepEPLowLatency.needs(small, group.size), DeepEPHighThroughput.needs(spec, group.size)
        )
        self.small = DeepEPLowLatency(small, group, self.buffer)
        self.large = DeepEPHighThroughput(spec, group, self.buffer)
        self.reserved_bytes = self.small.reserved_bytes
        self._dirty = False  # between nodes both write to the RDMA buffer, and low latency needs zeros there

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Any]]:
        if plan.fullest <= self.spec.small_steps:
            self._clean()
            return self.small.dispatch(x, routes, plan, scale)
        self._dirty = self.ranks > DEEPEP_NODE_RANKS
        return self.large.dispatch(x, routes, plan, scale)

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        return self.small.combine(y, handle) if isinstance(handle, Sent) else self.large.combine(y, handle)

    def before_replay(self) -> None:
        """Between nodes, a graph holds low latency only."""
        self._clean()

    def _clean(self) -> None:
        if self._dirty:
            self._dirty = False
            self.buffer.clean_low_latency_buffer(*self.small.shape)
