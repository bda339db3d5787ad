"""The adapter for DeepEP's high-throughput kernels."""

from collections.abc import Callable
from typing import Any

import deep_ep
import torch
from torch import Tensor

from moray.comm.group import Group
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec
from moray.quant.tensor import QuantTensor

WIDTH_GRAIN = 256  # the kernels fault on other widths
NVLINK_RANKS = 8  # DeepEP takes each run of eight ranks for one node


class DeepEPHighThroughput:
    def __init__(self, spec: TransportSpec, group: Group) -> None:
        self.spec, self.ranks = spec, group.size
        self.width = -(-spec.hidden // WIDTH_GRAIN) * WIDTH_GRAIN
        self.id_type = getattr(deep_ep, "topk_idx_t", torch.int64)
        row_bytes = self.width * spec.dtype.itemsize
        configs = deep_ep.Buffer.get_dispatch_config(group.size), deep_ep.Buffer.get_combine_config(group.size)
        rdma = group.size > NVLINK_RANKS
        self.buffer = deep_ep.Buffer(
            group.host,
            num_nvl_bytes=max(config.get_nvl_buffer_size_hint(row_bytes, group.size) for config in configs),
            num_rdma_bytes=max(config.get_rdma_buffer_size_hint(row_bytes, group.size) for config in configs) * rdma,
            num_qps_per_rank=deep_ep.Buffer.num_sms if rdma else 1,
            explicitly_destroy=True,  # the destructor waits for peers, which hangs once one has died
        )

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, Any]]:
        tokens = len(x)
        # A rank without tokens sends one row that goes nowhere: an empty tensor's null pointer would read as
        # "no ids" in the kernel, and the ranks would then disagree about the layout of their buffers.
        pad = torch.nn.functional.pad
        blank = (0, 0, 0, 0 if tokens else 1)
        ids = (routes.slots if tokens else pad(routes.slots, blank, value=-1)).to(self.id_type)
        weights = routes.weights if tokens else pad(routes.weights, blank)
        wide = x if tokens and self.width == self.spec.hidden else pad(x, (0, self.width - x.shape[1], *blank[2:]))
        per_rank, per_node, per_slot, in_rank, _ = self.buffer.get_dispatch_layout(ids, self.ranks * self.spec.slots)
        rows, local, local_weights, _, handle, _ = self.buffer.dispatch(
            wide,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_slot,
            topk_idx=ids,
            topk_weights=weights,
            # Room for the worst case spares the wait for the counts, which a graph cannot hold.
            num_worst_tokens=sum(plan.rows) if plan.graph else 0,
        )
        batch = TokenMajor(QuantTensor.plain(rows[:, : self.spec.hidden].contiguous()), local.int(), local_weights)
        return lambda: (batch, (handle, tokens))

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        layout, tokens = handle
        if self.width != self.spec.hidden:
            y = torch.nn.functional.pad(y, (0, self.width - self.spec.hidden))
        summed: Tensor = self.buffer.combine(y, layout)[0]
        return lambda: summed[:tokens, : self.spec.hidden].contiguous()
