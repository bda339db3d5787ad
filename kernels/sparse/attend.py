"""Absorbed latent attention over each row's chosen tokens."""

import triton
import triton.language as tl

from moray.kernels.sparse.indexer import WORDS

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a part that has seen nothing subtracts to 0
EXTRA_WORDS = tl.constexpr(4)
"""After a part's sums: its highest score, and its total weight."""


@triton.jit(do_not_specialize_on_alignment=["entries"])
def attend_chosen(
    queries: tl.tensor, latents: tl.tensor, chosen: tl.tensor, entries: tl.tensor, out: tl.tensor, scale: float,
    value_scale: float, STRIDE: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
    TOP_K: tl.constexpr, HEAD_BLOCK: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some heads of one row. With several `PARTS`, it has a share of the spans, and `out` gets sums."""
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    row, part = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    count = tl.minimum(tl.load(entries + row * WORDS + 1) + 1, TOP_K)
    column, further = tl.arange(0, RANK)[None, :], RANK + tl.arange(0, ROPE)[None, :]
    source = queries + row * STRIDE + tl.minimum(head, HEADS - 1)[:, None] * (RANK + ROPE)
    query, rotated = tl.load(source + column), tl.load(source + further)
    top, total = tl.full([HEAD_BLOCK], NO_SCORE, tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    mixed = tl.zeros([HEAD_BLOCK, RANK], tl.float32)
    for start in range(part * SPAN, count, PARTS * SPAN):
        index = start + tl.arange(0, SPAN)
        slot = tl.load(chosen + row * TOP_K + tl.minimum(index, count - 1))
        at = latents + slot.to(tl.int64)[:, None] * (RANK + ROPE)
        key = tl.load(at + column).to(query.dtype)
        scores = tl.dot(rotated, tl.trans(tl.load(at + further).to(query.dtype)), tl.dot(query, tl.trans(key)))
        scores = tl.where(index[None, :] < count, scores * scale, float("-inf"))
        best = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp2(top - best), tl.exp2(scores - best[:, None])
        top, total = best, total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), key, mixed * kept[:, None])
    real = head < HEADS
    if PARTS == 1:
        result = mixed * (value_scale / total)[:, None]
        tl.store(out + (row * HEADS + head)[:, None] * RANK + column, result.to(query.dtype), real[:, None])
    else:
        record = out + ((row * HEADS + head) * PARTS + part) * (RANK + EXTRA_WORDS)
        tl.store(record[:, None] + column, mixed, real[:, None])
        tl.store(record + RANK, top, real)
        tl.store(record + RANK + 1, total, real)


@triton.jit
def merge_parts(sums: tl.tensor, out: tl.tensor, value_scale: float, RANK: tl.constexpr, PARTS: tl.constexpr) -> None:
    """A program has one head of one row."""
    pair, column = tl.program_id(0), tl.arange(0, RANK)
    record = sums + (pair * PARTS + tl.arange(0, PARTS)) * (RANK + EXTRA_WORDS)
    tops = tl.load(record + RANK)
    kept = tl.exp2(tops - tl.max(tops))
    mixed = tl.sum(tl.load(record[:, None] + column[None, :]) * kept[:, None], 0)
    result = mixed * (value_scale / tl.sum(tl.load(record + RANK + 1) * kept))
    tl.store(out + pair * RANK + column, result.to(out.dtype.element_ty))
