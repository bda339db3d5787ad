"""Triton kernels on (token, choice) pairs: grouping them by slot, and summing their results by token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.operands import ceil_div


class Groups(NamedTuple):
    order: Tensor | None  # int32 [pairs]: slot s owns the pairs order[sum(counts[:s]):][:counts[s]]
    counts: Tensor  # int32 [slots]
    most_pairs: int  # that have a slot
    capacity: int = 0  # of an expert-major batch, where slot s owns the pairs from s * capacity on, in no other order


def group_pairs(slots: Tensor, slot_count: int) -> Groups:
    groups = Groups(slots.new_empty(slots.numel()), slots.new_empty(slot_count), slots.numel())
    _group[(slot_count,)](slots, groups.order, groups.counts, slots.numel(), 2048, num_warps=8)
    return groups


def sum_pairs(y: Tensor, slots: Tensor, weights: Tensor | None, lines: Tensor | None = None) -> Tensor:
    """`[pairs, hidden]` to `[tokens, hidden]`, in routing order. Pairs without a slot are never read.

    With `lines`, a pair's result is in that row of `y`. Each term is one fused multiply-add, as in csrc/ and DeepEP.
    """
    out = y.new_empty(len(slots), y.shape[1])
    _sum[(len(slots), ceil_div(y.shape[1], 1024))](y, slots, weights, lines, out, slots.shape[1], y.shape[1], 1024)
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
    y: tl.tensor, slots: tl.tensor, weights: tl.tensor, lines: tl.tensor, out: tl.tensor, top_k: int, hidden: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    pair = token * top_k
    while pair < (token + 1) * top_k:
        here = tl.load(slots + pair) >= 0
        line = pair if lines is None else tl.load(lines + pair)
        row = tl.load(y + line * hidden + col, here & (col < hidden), 0.0).to(tl.float32)
        if weights is None:
            total += row
        else:
            total = tl.fma(row, tl.load(weights + pair, here, 0.0), total)
        pair += 1
    tl.store(out + token * hidden + col, total, col < hidden)
