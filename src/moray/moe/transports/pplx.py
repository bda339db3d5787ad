"""The adapter for pplx-kernels: over CUDA IPC for small rounds on one node, and over NVSHMEM otherwise."""

import socket
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pplx_kernels import AllToAll
from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import ExpertMajor, Routes
from moray.moe.transports.base import Transport, TransportSpec, padded, round_up
from moray.moe.transports.wire import Wire, resize_rows


def _fits_ipc(spec: TransportSpec, group: Group) -> bool:
    """Collective. The IPC kernel is sound only while each of its blocks, one an SM, has at most one token to send.

    A block stages a token in shared memory, and stages its next without waiting for the warps that send the first.
    """
    on_gpu = group.device.type == "cuda"
    fits = not on_gpu or spec.capacity <= torch.cuda.get_device_properties(group.device).multi_processor_count
    hosts, fitting = zip(*group.share([zlib.crc32(socket.gethostname().encode()), fits]), strict=True)
    return len(set(hosts)) == 1 and all(fitting)


class Pplx(Transport):
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.ranks, self.wire = spec, group.size, Wire(spec, group.device)
        self.narrow = self.wire.empty(0)
        # Rows of codes and of scales are both whole 16-byte words.
        self.widths = [round_up(part.shape[1], grain) for part, grain in zip(self.narrow, (16, 4), strict=False)]
        code_bytes = self.widths[0] * self.narrow[0].element_size()
        shape = {
            "max_num_tokens": spec.capacity,
            "num_experts": group.size * spec.slots,
            "experts_per_token": spec.top_k,
            "rank": group.rank,
            "world_size": group.size,
            "dp_size": 1,  # ranks that hold the same tokens
            "hidden_dim": self.widths[0],
            "hidden_dim_bytes": code_bytes,
            "hidden_dim_scale_bytes": 4 * sum(self.widths[1:]),
        }
        rows = group.size * spec.slots * spec.capacity
        result_bytes = 4 * self.widths[0]  # it leaves room for float32
        if _fits_ipc(spec, group):
            assert group.host is not None
            self.kernels = AllToAll.intranode(**shape, group_name=group.host.group_name)
            self.reserved_bytes = rows * result_bytes  # one buffer serves both directions
        else:
            from moray.moe.transports.symmetric import join

            join(group)
            self.kernels = AllToAll.internode(**shape)
            self.kernels.destroy = lambda: None  # the destructor waits for peers, which hangs once one has died
            self.reserved_bytes = rows * (code_bytes + shape["hidden_dim_scale_bytes"] + 16 + 2 * result_bytes)

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[ExpertMajor, Any]]:
        # An id of -1 would be written out of bounds. Padding comes last, so a count on the device leaves it out.
        slots = padded(routes.slots, self.spec.top_k, 1, -1)
        real = (slots[:, :1] >= 0).sum(0, dtype=torch.int32).view(torch.uint32)
        tokens = {"indices": slots.clamp(min=0).view(torch.uint32), "bound_m": real}
        sent = [padded(part, width, 1) for part, width in zip(self.wire.encode(x, scale), self.widths, strict=True)]
        got = [part.new_empty(self.spec.slots, self.ranks * self.spec.capacity, part.shape[1]) for part in sent]
        counts = slots.new_empty(self.spec.slots)
        call = partial(
            self.kernels.dispatch,
            out_expert_num_tokens=counts,
            out_expert_x=got[0],
            out_expert_x_scale=got[1] if len(got) > 1 else None,
            dp_x=sent[0],
            dp_x_scale=sent[1] if len(sent) > 1 else None,
            **tokens,
        )
        call(do_send=True, do_recv=False)

        def receive() -> tuple[ExpertMajor, Any]:
            call(do_send=False, do_recv=True)
            parts = [resize_rows(part, counts, like.shape[1]) for part, like in zip(got, self.narrow, strict=True)]
            batch = ExpertMajor(self.wire.assemble(parts, scale), counts, sum(plan.rows) * self.spec.top_k)
            return batch, (tokens, routes.weights, counts)

        return receive

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        tokens, weights, counts = handle
        out = y.new_zeros(max(len(weights), 1), self.widths[0])  # padding rows are not written
        call = partial(
            self.kernels.combine,
            out_tokens=out,
            weights=padded(weights, self.spec.top_k, 1),
            expert_y=resize_rows(y, counts, self.widths[0]),
            **tokens,
        )
        call(do_send=True, do_recv=False)

        def receive() -> Tensor:
            call(do_send=False, do_recv=True)
            return out[: len(weights), : self.spec.hidden].contiguous()

        return receive
