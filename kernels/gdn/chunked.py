"""The gated delta net over prompts, a block of rows at a time on the tensor cores.

With `g` the log decay summed from the block's start and `S` the state there, the rows' corrections `U` solve
`(I + A) U = beta (V - exp(g) K S)`, where `A[i, j] = beta[i] exp(g[i] - g[j]) k[i].k[j]` below the diagonal.
All that needs no state is done for every block at once. Only `scan` walks a sequence in order.

A graph's lists end in many unused entries, so the grids are short and each program takes entries until one is unused.
"""

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.gdn import operands
from moray.kernels.gdn.pending import clear_pending, load_settled
from moray.kernels.gdn.shared import (
    DIM,
    KEPT,
    L2_EPS,
    NULL_SLOT,
    WORDS,
    first_channel,
    log_decay,
    read_entry,
    silu,
    store_gated,
)

ROWS = tl.constexpr(operands.BLOCK_ROWS)
LEVELS = tl.constexpr(operands.BLOCK_ROWS.bit_length() - 1)
LISTS = ["runs", "blocks"]


@triton.jit(do_not_specialize=["block_count"], do_not_specialize_on_alignment=LISTS)
def convolve(
    qkvz: tl.tensor, taps: tl.tensor, conv: tl.tensor, runs: tl.tensor, blocks: tl.tensor, block_count: int,
    qkv: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution, SiLU and the L2 norm, for one head of queries, keys or values."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    STRIDE: tl.constexpr = CHANNELS + HEADS * DIM
    group, block = tl.program_id(0), tl.program_id(1)
    part = tl.minimum(group // KEY_HEADS, 2)
    head = tl.where(part < 2, group % KEY_HEADS * (HEADS // KEY_HEADS), group - 2 * KEY_HEADS)
    column = tl.arange(0, DIM)[None, :]
    channel = group * DIM + column
    first, count, _, run = read_entry(blocks, block, block_count)
    take_turn(CHAINED)
    while count > 0:
        source, begin = tl.load(runs + run * WORDS + 2), tl.load(runs + run * WORDS + 3)
        kept = conv + ((source.to(tl.int64) * HEADS + head) * KEPT * 3 + part) * DIM + column
        row = first + tl.arange(0, ROWS)[:, None]
        real = row < first + count
        total = tl.zeros([ROWS, DIM], tl.float32)
        for tap in tl.static_range(KEPT + 1):
            earlier = row - KEPT + tap
            at = qkvz + earlier.to(tl.int64) * STRIDE + channel
            at = tl.where(earlier >= begin, at, kept + (earlier - begin + KEPT) * 3 * DIM)
            values = tl.load(at, real & ((earlier >= begin) | (source != NULL_SLOT)), 0)
            total += values.to(tl.float32) * tl.load(taps + tap * CHANNELS + channel)
        total = silu(total)
        if part < 2:
            total *= tl.rsqrt((tl.sum(total * total, 1) + L2_EPS) * tl.where(part == 0, DIM, 1))[:, None]
        tl.store(qkv + row.to(tl.int64) * CHANNELS + channel, total, real)
        block += tl.num_programs(1)
        first, count, _, run = read_entry(blocks, block, block_count)


@triton.jit
def _invert(lower: tl.tensor, narrow: tl.constexpr) -> tl.tensor:
    """`(I + lower)^-1`, by joining diagonal blocks in pairs. A power series would overflow on repeated keys."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    negated = (-lower).to(narrow)
    for level in tl.static_range(1, LEVELS):
        rounded = inverse.to(narrow)
        corners = tl.dot(tl.where((i ^ j) >> level == 1, negated, 0.0).to(narrow), rounded)
        inverse = tl.dot(rounded, corners.to(narrow), inverse)
    return inverse


@triton.jit(do_not_specialize=["block_count"], do_not_specialize_on_alignment=LISTS)
def solve(
    qkv: tl.tensor, ba: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, blocks: tl.tensor, block_count: int,
    squares: tl.tensor, decays: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """For each row and head, `decays` gets `g`, and `squares` its lines of `(I + A)^-1 beta` and of the scores."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    NARROW: tl.constexpr = tl.float32 if qkv.dtype.element_ty == tl.float32 else tl.float16  # the inverse is near 1
    head, block = tl.program_id(0), tl.program_id(1)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    index = tl.arange(0, ROWS)
    first, count, _, _ = read_entry(blocks, block, block_count)
    take_turn(CHAINED)
    while count > 0:
        row, real = (first + index).to(tl.int64), index < count
        line = qkv + row[:, None] * CHANNELS + tl.arange(0, DIM)[None, :]
        queries = tl.load(line + first_channel(0, head, KEY_HEADS, HEADS), real[:, None], 0)
        keys = tl.load(line + first_channel(1, head, KEY_HEADS, HEADS), real[:, None], 0)
        b, a = tl.load(ba + row * 2 * HEADS + head, real, 0), tl.load(ba + row * 2 * HEADS + HEADS + head, real, 0)
        beta = tl.where(real, tl.sigmoid(b.to(tl.float32)), 0.0)
        g = tl.cumsum(tl.where(real, log_decay(a, rate, bias), 0.0))
        tl.store(decays + row * HEADS + head, g, real)
        fading = tl.exp(tl.where(index[:, None] >= index[None, :], g[:, None] - g[None, :], -float("inf")))
        square = squares + (row[:, None] * HEADS + head) * 2 * ROWS + index[None, :]
        tl.store(square + ROWS, tl.dot(queries, tl.trans(keys)) * fading, real[:, None])
        lower = tl.where(index[:, None] > index[None, :], tl.dot(keys, tl.trans(keys)) * fading * beta[:, None], 0.0)
        tl.store(square, _invert(lower, NARROW) * beta[None, :], real[:, None])
        block += tl.num_programs(1)
        first, count, _, _ = read_entry(blocks, block, block_count)


@triton.jit(do_not_specialize=["run_count"], do_not_specialize_on_alignment=LISTS)
def scan(
    qkv: tl.tensor, squares: tl.tensor, decays: tl.tensor, recurrent: tl.tensor, pending: tl.tensor, runs: tl.tensor,
    run_count: int, blocks: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Carries `WIDTH` columns of one head's state through a run, and puts the results in the values' place.

    All is transposed, so that what depends on the state stays in registers as the left operand.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, part, run = tl.program_id(1), tl.program_id(0), tl.program_id(2)
    index, key_column, column = tl.arange(0, ROWS), tl.arange(0, DIM), part * WIDTH + tl.arange(0, WIDTH)
    inside = head * DIM * DIM + column[:, None] + key_column[None, :] * DIM
    first_block, count, source, _ = read_entry(runs, run, run_count)
    take_turn(CHAINED)
    while count > 0:
        own = blocks + first_block * WORDS
        state = load_settled(recurrent, pending, source, head, key_column[None, :], column[:, None], HEADS)
        for block in range(count):
            first, rows = tl.load(own + block * WORDS), tl.load(own + block * WORDS + 1)
            row, real = (first + index).to(tl.int64), index < rows
            line = qkv + row[:, None] * CHANNELS
            queries = tl.load(line + first_channel(0, head, KEY_HEADS, HEADS) + key_column[None, :], real[:, None], 0)
            keys = tl.load(line + first_channel(1, head, KEY_HEADS, HEADS) + key_column[None, :], real[:, None], 0)
            at_values = line + first_channel(2, head, KEY_HEADS, HEADS) + column[None, :]
            values = tl.load(at_values, real[:, None], 0)
            square = squares + (row[:, None] * HEADS + head) * 2 * ROWS + index[None, :]
            solver, scores = tl.load(square, real[:, None], 0), tl.load(square + ROWS, real[:, None], 0)
            g = tl.load(decays + row * HEADS + head, real, 0)
            last = tl.load(decays + (first + rows - 1) * HEADS + head)

            rounded, faded = state.to(dtype), tl.exp(g)[None, :]
            errors = tl.trans(values).to(tl.float32) - tl.dot(rounded, tl.trans(keys)) * faded
            mixed = tl.dot(rounded, tl.trans(queries)) * faded
            corrections = tl.dot(errors.to(dtype), tl.trans(solver))
            state = tl.dot((corrections * tl.exp(last - g)[None, :]).to(dtype), keys, state * tl.exp(last))
            mixed = tl.dot(corrections.to(dtype), tl.trans(scores), mixed)
            tl.store(at_values, tl.trans(mixed.to(dtype)), real[:, None])
            target = tl.load(own + block * WORDS + 2)
            if target != NULL_SLOT:
                tl.store(recurrent + target.to(tl.int64) * HEADS * DIM * DIM + inside, state)
        run += tl.num_programs(2)
        first_block, count, source, _ = read_entry(runs, run, run_count)


@triton.jit(do_not_specialize=["run_count"], do_not_specialize_on_alignment=LISTS)
def keep_rows(
    qkvz: tl.tensor, conv: tl.tensor, pending: tl.tensor, runs: tl.tensor, run_count: int, blocks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Stores all but the matrix for each block that has a target, once `convolve` and `scan` have read the sources."""
    head, run = tl.program_id(0), tl.program_id(1)
    line, part = tl.arange(0, 16)[:, None] // 3, tl.arange(0, 16)[:, None] % 3
    column, wanted = tl.arange(0, DIM)[None, :], line < KEPT
    inside = head * KEPT * 3 * DIM + (line * 3 + part) * DIM + column
    SLOT: tl.constexpr = HEADS * KEPT * 3 * DIM
    first_block, count, source, begin = read_entry(runs, run, run_count)
    take_turn(CHAINED)
    while count > 0:
        # Only a block that ends within KEPT rows of the start needs the source, which one of them may overwrite.
        earlier = conv + source.to(tl.int64) * SLOT + inside
        present = wanted & (source != NULL_SLOT)
        after_one = tl.load(earlier + 3 * DIM, present & (line + 1 < KEPT), 0)
        after_two = tl.load(earlier + 6 * DIM, present & (line + 2 < KEPT), 0)
        tl.debug_barrier()
        for block in range(first_block, first_block + count):
            first, rows, target, _ = read_entry(blocks, block, block + 1)
            if target != NULL_SLOT:
                row = first + rows - KEPT + line
                at = (
                    qkvz
                    + row.to(tl.int64) * (2 * (KEY_HEADS + HEADS) * DIM)
                    + first_channel(part, head, KEY_HEADS, HEADS)
                )
                values = tl.load(at + column, wanted & (row >= begin), 0)
                values = tl.where(row >= begin, values, tl.where(first + rows - begin == 1, after_one, after_two))
                tl.store(conv + target.to(tl.int64) * SLOT + inside, values, wanted)
                clear_pending(pending, target, head, HEADS)
        run += tl.num_programs(1)
        first_block, count, source, begin = read_entry(runs, run, run_count)


@triton.jit(do_not_specialize=["block_count", "stride"], do_not_specialize_on_alignment=LISTS)
def normalise(
    qkvz: tl.tensor, qkv: tl.tensor, gain: tl.tensor, eps: float, blocks: tl.tensor, block_count: int, out: tl.tensor,
    scales: tl.tensor, stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm of what `scan` left."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, block = tl.program_id(0), tl.program_id(1)
    index, column = tl.arange(0, ROWS), tl.arange(0, DIM)
    gains = tl.load(gain + column)
    first, count, _, _ = read_entry(blocks, block, block_count)
    take_turn(CHAINED)
    while count > 0:
        row, real = (first + index)[:, None].to(tl.int64), index < count
        at_mixed = qkv + row * CHANNELS + first_channel(2, head, KEY_HEADS, HEADS) + column[None, :]
        at_gate = qkvz + row * (CHANNELS + HEADS * DIM) + first_channel(3, head, KEY_HEADS, HEADS) + column[None, :]
        mixed, gate = tl.load(at_mixed, real[:, None], 0).to(tl.float32), tl.load(at_gate, real[:, None], 0)
        store_gated(mixed, gate, gains, eps, first + index, real, head, out, scales, stride, HEADS, CHAINED)
        block += tl.num_programs(1)
        first, count, _, _ = read_entry(blocks, block, block_count)
