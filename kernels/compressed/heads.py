"""The Triton kernels before and after attention. A row's cosines lie `TURNS` words before its sines."""

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.dense.rows import store_fp8
from moray.kernels.sparse.operands import ROW_WORDS
from moray.messages.requests import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
WORDS = tl.constexpr(ROW_WORDS)
LISTED = tl.constexpr(512)
"""Rows of the cache at a time."""


@triton.jit
def rotated(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def turn(x: tl.tensor, cosines: tl.tensor, PAIRS: tl.constexpr, TURNS: tl.constexpr, SIGN: tl.constexpr) -> tl.tensor:
    """The last pairs of float32 `[heads, columns]`."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (x.shape[1] // 2 - PAIRS)
    return rotated(x, tl.load(cosines + pair, pair >= 0, 1.0), SIGN * tl.load(cosines + TURNS + pair, pair >= 0, 0.0))


@triton.jit
def turn_queries(
    queries: tl.tensor, rotations: tl.tensor, EPS: tl.constexpr, STRIDE: tl.constexpr, BLOCKS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, TURNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block of one row's heads."""
    row, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    at = queries + row * STRIDE + (block * HEADS + tl.arange(0, HEADS)[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    take_turn(CHAINED)
    x = tl.load(at).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
    tl.store(at, turn(x, rotations + row * 2 * TURNS, PAIRS, TURNS, 1).to(queries.dtype.element_ty))


@triton.jit(
    do_not_specialize=["table", "first", "first_entry", "width"],
    do_not_specialize_on_alignment=["contexts", "pages", "owners", "bases"],
)
def list_rows(
    contexts: tl.tensor, pages: tl.tensor, owners: tl.tensor, bases: tl.tensor, table: int, first: int,
    first_entry: int, picked: tl.tensor, slots: tl.tensor, counts: tl.tensor, width: int, WINDOW: tl.constexpr,
    SPAN: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, PAGE_ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row."""
    row = tl.program_id(0).to(tl.int64)
    base, end = tl.load(contexts + row * WORDS), tl.load(contexts + row * WORDS + 1) + 1
    own_pages, seen = pages + tl.load(bases + tl.load(owners + row) + table), tl.minimum(end, WINDOW)
    line, token = slots + row * width, end - seen + tl.arange(0, SPAN)
    recent = tl.load(own_pages + token // PAGE, token < end, 0) * PAGE_ROWS + first + token % PAGE
    take_turn(CHAINED)
    tl.store(line + tl.arange(0, SPAN), recent, token < end)
    count = 0
    if RATIO > 0:
        count = end // RATIO if picked is None else tl.minimum(end // RATIO, TOP_K)
        for done in range(0, count, LISTED):
            entry = done + tl.arange(0, LISTED)
            if picked is None:
                last = entry * RATIO + RATIO - 1
                found = tl.load(pages + base + last // PAGE, entry < count, 0) * PAGE_ROWS + last % PAGE // RATIO
            else:
                slot = tl.load(picked + row * TOP_K + entry, entry < count, 0)
                found = slot // (PAGE // RATIO) * PAGE_ROWS + slot % (PAGE // RATIO)
            tl.store(line + seen + entry, found + first_entry, entry < count)
    tl.store(counts + row, seen + count)


@triton.jit(do_not_specialize=["stride"])
def turn_back(
    results: tl.tensor, rotations: tl.tensor, codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int,
    FORMAT: tl.constexpr, BLOCKS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    TURNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block of one row's heads. Plain results stay in place, so only their last columns are touched."""
    row, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    SPAN: tl.constexpr = 2 * PAIRS if FORMAT == "plain" else DIM
    head = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    at = results + head * DIM + (DIM - SPAN) + tl.arange(0, SPAN)[None, :]
    take_turn(CHAINED)
    x = turn(tl.load(at).to(tl.float32), rotations + row * 2 * TURNS, PAIRS, TURNS, -1).to(results.dtype.element_ty)
    if FORMAT == "plain":
        tl.store(at, x)
    else:
        GROUPS: tl.constexpr = HEADS * DIM // 128
        COLS: tl.constexpr = BLOCKS * HEADS * DIM
        groups = tl.reshape(x.to(tl.float32), [GROUPS, 128])
        store_fp8(groups, row, block * GROUPS, COLS, codes, scales, static_scale, stride, FORMAT, CHAINED)
