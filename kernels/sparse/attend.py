"""Attention of all a row's heads over its chosen rows of a cache, whose first columns are also the values."""

import math

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.compressed.heads import turn
from moray.kernels.dense.rows import quantise_groups

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a part that has seen nothing subtracts to 0
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["counts"])
def attend_chosen(
    queries: tl.tensor, cache: tl.tensor, slots: tl.tensor, counts: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    logs: tl.tensor, width: int, scale: float, value_scale: float, STRIDE: tl.constexpr, HEADS: tl.constexpr,
    RANK: tl.constexpr, ROPE: tl.constexpr, HEAD_BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some heads of one row, and a share of its spans. `out` and `logs` are as `merge_parts` takes."""
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    row, part = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    count, column, real = tl.load(counts + row), tl.arange(0, RANK)[None, :], head < HEADS
    source = queries + row * STRIDE + tl.minimum(head, HEADS - 1)[:, None] * (RANK + ROPE)
    query = tl.load(source + column)
    if ROPE:
        further = RANK + tl.arange(0, ROPE)[None, :]
        rotated = tl.load(source + further)
    top, total = tl.full([HEAD_BLOCK], NO_SCORE, tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    if sinks is not None:
        top = tl.maximum(top, tl.load(sinks + head, real & (part == 0), float("-inf")) * LOG2_E)
        total += (top > NO_SCORE).to(tl.float32)
    mixed = tl.zeros([HEAD_BLOCK, RANK], tl.float32)
    for start in range(part * SPAN, count, tl.num_programs(1) * SPAN):
        index = start + tl.arange(0, SPAN)
        slot = tl.load(slots + row * width + tl.minimum(index, count - 1))
        at = cache + slot.to(tl.int64)[:, None] * (RANK + ROPE)
        key = tl.load(at + column).to(query.dtype)
        scores = tl.dot(query, tl.trans(key))
        if ROPE:
            scores = tl.dot(rotated, tl.trans(tl.load(at + further).to(query.dtype)), scores)
        scores = tl.where(index[None, :] < count, scores * (scale * LOG2_E), float("-inf"))
        best = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp2(top - best), tl.exp2(scores - best[:, None])
        top, total = best, total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), key, mixed * kept[:, None])
    total = tl.maximum(total, 1.0)  # it is less only in a part that has seen nothing
    pair = (part * (tl.num_programs(0) // BLOCKS) + row) * HEADS + head
    result = mixed * (value_scale / total)[:, None]
    tl.store(out + pair[:, None] * RANK + column, result.to(query.dtype), real[:, None])
    if logs is not None:
        tl.store(logs + pair, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["scale_stride", "parts"])
def merge_parts(
    results: tl.tensor, logs: tl.tensor, rotations: tl.tensor, out: tl.tensor, scales: tl.tensor, scale_stride: int,
    parts: int, RANK: tl.constexpr, PAIRS: tl.constexpr, ROTATION_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one head of one row. Each part gives its own result, and log2 of its softmax's denominator.

    Those are `[parts, rows, heads, RANK]` and `[parts, rows, heads]`.
    """
    head, row, pairs = tl.program_id(0), tl.program_id(1), tl.num_programs(0) * tl.num_programs(1)
    pair, column, part = row * tl.num_programs(0) + head, tl.arange(0, RANK), tl.arange(0, BLOCK)
    take_turn(CHAINED)
    top, total, mixed = tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32), tl.zeros([RANK], tl.float32)
    for first in range(0, parts, BLOCK):
        record, real = (first + part) * pairs + pair, first + part < parts
        tops = tl.load(logs + record, real, float("-inf"))
        values = tl.load(results + record[:, None] * RANK + column[None, :], real[:, None], 0).to(tl.float32)
        best = tl.maximum(top, tl.max(tops))
        kept, weights = tl.exp2(top - best), tl.exp2(tops - best)
        top, total, mixed = best, total * kept + tl.sum(weights), mixed * kept + tl.sum(values * weights[:, None], 0)
    mixed /= total
    if rotations is not None:
        cosines = rotations + row * 2 * ROTATION_STRIDE
        mixed = tl.reshape(turn(mixed[None, :], cosines, PAIRS, ROTATION_STRIDE, -1), [RANK])
    if scales is None:
        tl.store(out + pair * RANK + column, mixed.to(out.dtype.element_ty))
    else:
        codes, group_scales = quantise_groups(tl.reshape(mixed, [RANK // 128, 128]), CHAINED)
        tl.store(out + pair * RANK + column, tl.reshape(codes, [RANK]))
        tl.store(scales + (head * (RANK // 128) + tl.arange(0, RANK // 128)) * scale_stride + row, group_scales)
