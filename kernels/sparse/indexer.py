"""The indexer's Triton kernels. `operands.RowContexts` gives the layout of `entries`."""

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.codes import encode_e4m3
from moray.kernels.compressed.heads import turn
from moray.kernels.sparse import operands
from moray.messages.requests import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
WORDS = tl.constexpr(operands.ROW_WORDS)
SPAN = tl.constexpr(operands.SPAN)
KEY_EPS = tl.constexpr(operands.KEY_EPS)
DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(1 << DIGIT_BITS.value)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_keys(
    raw: tl.tensor, norm: tl.tensor, rotations: tl.tensor, slots: tl.tensor, keys: tl.tensor, DIM: tl.constexpr,
    PAIRS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row. `keys` are bytes if they are FP8."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    take_turn(CHAINED)
    x = tl.load(raw + row * DIM + column).to(tl.float32)
    x -= tl.sum(x) / DIM
    x = x * tl.rsqrt(tl.sum(x * x) / DIM + KEY_EPS) * tl.load(norm + column) + tl.load(norm + DIM + column)
    x = tl.reshape(turn(x[None, :], rotations + row * 2 * PAIRS, PAIRS, PAIRS, 1), [DIM])
    at = keys + tl.load(slots + row).to(tl.int64) * DIM + column
    if keys.dtype.element_ty == tl.uint8:
        tl.store(at, encode_e4m3(x))
    else:
        tl.store(at, x.to(keys.dtype.element_ty))


@triton.jit(do_not_specialize=["first_row", "stride"], do_not_specialize_on_alignment=["entries", "pages"])
def score_tokens(
    queries: tl.tensor, weights: tl.tensor, keys: tl.tensor, entries: tl.tensor, pages: tl.tensor, scores: tl.tensor,
    first_row: int, stride: int, QUERY_STRIDE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    PER_PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has `ROWS` of a tile, and takes turns with others at its spans. `scores` begins with `first_row`.

    A score is the same instructions whatever the tile holds besides, so its bits do not depend on the batch.
    """
    row, skipped = first_row + tl.program_id(0), tl.program_id(2) * ROWS
    base, position = tl.load(entries + row * WORDS), tl.load(entries + row * WORDS + 1) + skipped
    count = tl.minimum(tl.load(entries + row * WORDS + 2) - skipped, ROWS)
    end = (position + count) // (PAGE // PER_PAGE)
    if (count <= 0) | (end <= TOP_K):
        return
    line, column, member = tl.arange(0, ROWS * HEADS), tl.arange(0, DIM), tl.arange(0, ROWS)
    owner, head, real = (row + skipped + line // HEADS).to(tl.int64), line % HEADS, line < count * HEADS
    tile = tl.load(queries + (owner * QUERY_STRIDE + head * DIM)[:, None] + column[None, :], real[:, None], 0)
    factors = tl.load(weights + owner * WEIGHT_STRIDE + head, real, 0).to(tl.float32)
    lines = scores + (tl.program_id(0) + skipped + member).to(tl.int64) * stride
    for start in range(tl.program_id(1) * SPAN, end, tl.num_programs(1) * SPAN):
        token = start + tl.arange(0, SPAN)
        held = tl.minimum(token, end - 1)  # beyond the end, a page may hold anything
        at = tl.load(pages + base + held // PER_PAGE).to(tl.int64) * PAGE_STRIDE + held % PER_PAGE * DIM
        key = tl.load(keys + at[:, None] + column[None, :]).to(tile.dtype)
        terms = tl.maximum(tl.dot(key, tl.trans(tile)), 0.0) * factors[None, :]
        sums = tl.sum(tl.reshape(terms, [SPAN, ROWS, HEADS]), 2)
        tl.store(lines[None, :] + token[:, None], sums, member[None, :] < count)


@triton.jit
def _ranks(line: tl.tensor, token: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores. Both zeros have the same, and even NaN has its place."""
    score = tl.load(line + token, token < end, 0.0)
    bits = tl.where(score == 0.0, 0, score.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | (-1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_row", "stride"], do_not_specialize_on_alignment=["entries", "pages"])
def choose_tokens(
    scores: tl.tensor, entries: tl.tensor, pages: tl.tensor, chosen: tl.tensor, chosen_counts: tl.tensor,
    first_row: int, stride: int, PER_PAGE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row. It finds the last chosen score a digit at a time, until no more are needed to tell it."""
    row = first_row + tl.program_id(0)
    base, end = tl.load(entries + row * WORDS), (tl.load(entries + row * WORDS + 1) + 1) // (PAGE // PER_PAGE)
    tl.store(chosen_counts + row, tl.minimum(end, TOP_K))
    line, bins = scores + tl.program_id(0).to(tl.int64) * stride, tl.arange(0, 2 * DIGITS)
    scored = tl.where(end > TOP_K, end, 0)
    # Of the `tied` tokens whose bits under `known` are `border`, `wanted` are chosen. So are all above them.
    known, border = tl.zeros([], tl.uint32), tl.zeros([], tl.uint32)
    tied, wanted, shift = end, tl.minimum(end, TOP_K), tl.full([], 32, tl.int32)
    while (tied > wanted) & (shift > 0):
        shift -= DIGIT_BITS
        place = shift.to(tl.uint32)
        counts = tl.zeros([2 * DIGITS], tl.int32)
        for start in range(0, end, BLOCK):
            token = start + tl.arange(0, BLOCK)
            ranks = _ranks(line, token, end)
            digits = (ranks >> place).to(tl.int32) & (DIGITS - 1)
            counts += tl.histogram(tl.where((token < end) & ((ranks & known) == border), digits, DIGITS), 2 * DIGITS)
        counts = tl.where(bins < DIGITS, counts, 0)
        above = tied - tl.cumsum(counts)
        digit = tl.sum((above >= wanted).to(tl.int32))
        tied = tl.sum(tl.where(bins == digit, counts, 0))
        wanted -= tl.sum(tl.where(bins == digit, above, 0))
        known |= tl.full([], DIGITS - 1, tl.uint32) << place
        border |= digit.to(tl.uint32) << place

    out, taken = chosen + row.to(tl.int64) * TOP_K, tl.zeros([], tl.int32)
    for start in range(0, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        ranks = _ranks(line, token, scored) & known
        ties = ((token < end) & (ranks == border)).to(tl.int32)
        takes = ((token < end) & (ranks > border)) | ((ties != 0) & (tl.cumsum(ties) <= wanted))
        slot = tl.load(pages + base + token // PER_PAGE, takes, 0) * PER_PAGE + token % PER_PAGE
        tl.store(out + taken + tl.cumsum(takes.to(tl.int32)) - 1, slot, takes)
        taken += tl.sum(takes.to(tl.int32))
        wanted -= tl.sum(ties)
