"""Triton kernels on (token, choice) pairs: grouping them by slot, and summing their results by token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.operands import ceil_div


class Groups(NamedTuple):
    order: Tensor  # int32 [pairs]: slot s owns the pairs order[sum(counts[:s]):][:counts[s]]
    counts: Tensor  # int32 [slots]


def group_pairs(slots: Tensor, slot_count: int) -> Groups:
    groups = Groups(slots.new_empty(slots.numel()), slots.new_empty(slot_count))
    _group[(slot_count,)](slots, *groups, slots.numel(), 2048, num_warps=8)
    return groups


def sum_pairs(y: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """`[pairs, hidden]` to `[tokens, hidden]`, in routing order. Pairs without a slot are never read."""
    out = y.new_empty(len(slots), y.shape[1])
    _sum[(len(slots), ceil_div(y.shape[1], 1024))](y, slots, weights, out, slots.shape[1], y.shape[1], 1024)
    return out


@triton.jit(do_not_specialize=["pairs"])
def _group(slots: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: int, BLOCK: tl.constexpr) -> None:
    mine = tl.program_id(0)
    lower = tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < pairs:  # Triton's interpreter cannot take a `range` of a run-time number under NumPy 2.4
        pair = start + tl.arange(0, BLOCK)
        start += BLOCK
        slot = tl.load(slots + pair, pair < pairs, -1)
        lower += (slot >= 0) & (slot < mine)
    first = tl.sum(lower)
    count = 0
    start = 0
    while start < pairs:
        pair = start + tl.arange(0, BLOCK)
        start += BLOCK
        hit = (tl.load(slots + pair, pair < pairs, -1) == mine).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(hit, 0) - 1, pair, hit != 0)
        count += tl.sum(hit)
    tl.store(counts + mine, count)


@triton.jit(do_not_specialize=["top_k"])
def _sum(
    y: tl.tensor, slots: tl.tensor, weights: tl.tensor, out: tl.tensor, top_k: int, hidden: int, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    pair = token * top_k
    while pair < (token + 1) * top_k:
        here = tl.load(slots + pair) >= 0
        row = tl.load(y + pair * hidden + col, here & (col < hidden), 0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + pair, here, 0.0)
        total += row
        pair += 1
    tl.store(out + token * hidden + col, total, col < hidden)
