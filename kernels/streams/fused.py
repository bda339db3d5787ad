"""Residual streams on a GPU, in two launches a block: one writes the streams, and the other reads them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn, take_turn_first
from moray.kernels.dense.rows import destination, store_fp8
from moray.kernels.dense.twins import Delta, Normed
from moray.kernels.operands import ceil_div
from moray.kernels.streams.twins import GPU_COLUMNS, GPU_STREAMS, StreamOps, Streams, StreamWeights
from moray.quant.rows import Fp8Rows, InputFormat

COUNT = tl.constexpr(GPU_STREAMS)
LOGITS = tl.constexpr((2 + GPU_STREAMS) * GPU_STREAMS)
WRITING = tl.constexpr((1 + GPU_STREAMS) * GPU_STREAMS)
WORDS = tl.constexpr(32)
"""Of a row's sums over some columns: the logits, and then the squares."""
FEW_ROWS = 512
FEW_TILE, MANY_TILE = 16, 32
"""Rows of a program that writes."""
READ_COLUMNS = 1024
"""For each warp of a program that reads."""
MIXED_ROWS = tl.constexpr(4)
"""Of a program that works out the mix."""


class FusedStreamOps(StreamOps):
    def pack(self, projection: Tensor) -> Tensor:
        """As two bfloat16 terms, which keep 16 bits and suit the tensor cores."""
        high = projection.bfloat16()
        return torch.stack([high, (projection - high).bfloat16()])

    def __call__(
        self, streams: Streams, delta: Delta, weights: StreamWeights, gain: Tensor, to: InputFormat, keep_plain: bool
    ) -> Normed:
        values = streams.values
        rows, _, hidden = values.shape
        if streams.writing is None:
            streams.writing = values.new_empty(rows, WRITING.value, dtype=torch.float32)
        sums = values.new_empty(rows, hidden // GPU_COLUMNS, WORDS.value, dtype=torch.float32)
        if to.quantised:
            quantised = Fp8Rows.empty(rows, hidden, to.format, values.device)
            out = Normed(quantised, values.new_empty(rows, hidden) if keep_plain else None)
        else:
            plain = values.new_empty(rows, hidden)
            out = Normed(plain, plain)
        self._run(streams, delta if isinstance(delta, tuple) else (delta, None), weights, gain, sums, out, to)
        return out

    def _run(
        self, streams: Streams, deltas: tuple[Tensor | None, Tensor | None], weights: StreamWeights, gain: Tensor,
        sums: Tensor, out: Normed, to: InputFormat,
    ) -> None:  # fmt: skip
        spec, values, shares = self.spec, streams.values, sums.shape[1]
        (rows, _, hidden), options = values.shape, chained(values.device)
        tile = FEW_TILE if rows <= FEW_ROWS or self.deterministic else MANY_TILE
        _write_streams[shares, ceil_div(rows, tile)](
            values, *deltas, streams.writing, weights.projection, sums, rows, hidden, tile, GPU_COLUMNS, num_warps=4,
            **options,
        )  # fmt: skip
        _read_streams[(rows + ceil_div(rows, MIXED_ROWS.value),)](
            values, sums, weights.affine, gain, streams.writing, out.plain, rows, *destination(out.rows, to), spec.eps,
            spec.floor, spec.rounds, hidden, triton.next_power_of_2(hidden // 128), shares,
            triton.next_power_of_2(shares), num_warps=max(triton.next_power_of_2(hidden) // READ_COLUMNS, 4),
            **options,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _write_streams(
    values: tl.tensor, delta: tl.tensor, more: tl.tensor, writing: tl.tensor, projection: tl.tensor, sums: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some columns of all the streams of some rows, and leaves its share of the next block's logits."""
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, word = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, WORDS)
    real, at = row < rows, values + row * (COUNT * HIDDEN) + column
    line = tl.arange(0, 2 * WORDS)[:, None]
    lines = projection + (line // WORDS * LOGITS + line % WORDS) * (COUNT * HIDDEN) + column
    terms = [tl.load(lines + i * HIDDEN, line % WORDS < LOGITS, 0.0) for i in (0, 1, 2, 3)]
    take_turn_first(CHAINED)
    old = [tl.load(at + i * HIDDEN, real, 0.0) for i in (0, 1, 2, 3)]
    if delta is not None:
        change = tl.load(delta + row * HIDDEN + column, real, 0.0).to(tl.float32)
        if more is not None:
            change += tl.load(more + row * HIDDEN + column, real, 0.0).to(tl.float32)
        shares = writing + row * WRITING
        new = [_written(shares + i, real, change, old) for i in (0, 1, 2, 3)]
    else:
        new = old
    logits, squares = tl.zeros([2 * WORDS, ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for i in tl.static_range(COUNT):
        if delta is not None:
            tl.store(at + i * HIDDEN, new[i], real)
        squares += new[i].to(tl.float32) * new[i].to(tl.float32)
        logits = tl.dot(terms[i].to(new[i].dtype), tl.trans(new[i]), logits)
    logits = tl.trans(tl.sum(tl.reshape(logits, [2, WORDS, ROWS]), 0))
    out = sums + (row * tl.num_programs(0) + tl.program_id(0)) * WORDS
    tl.store(out + word[None, :], logits, real & (word[None, :] < LOGITS))
    tl.store(out + LOGITS, tl.sum(squares, 1, keep_dims=True), real)


@triton.jit
def _written(shares: tl.tensor, real: tl.tensor, change: tl.tensor, old: tl.tensor) -> tl.tensor:
    """One stream. `shares` points at its writing gate, which its column of the mix follows."""
    total = tl.load(shares, real, 0.0) * change
    for i in tl.static_range(COUNT):
        total += tl.load(shares + (i + 1) * COUNT, real, 0.0) * old[i].to(tl.float32)
    return total.to(old[0].dtype)


@triton.jit(do_not_specialize=["rows", "stride"])
def _read_streams(
    values: tl.tensor, sums: tl.tensor, affine: tl.tensor, gain: tl.tensor, writing: tl.tensor, out: tl.tensor,
    rows: int, codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr,
    EPS: tl.constexpr, FLOOR: tl.constexpr, ROUNDS: tl.constexpr, HIDDEN: tl.constexpr, GROUPS: tl.constexpr,
    SHARES: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs work out the writing gates and the mix, which takes as long as a row does for each other."""
    row = tl.program_id(0) - tl.cdiv(rows, MIXED_ROWS)
    if row < 0:
        take_turn(CHAINED)
        _mix(sums, affine, writing, rows, EPS, FLOOR, ROUNDS, HIDDEN, SHARES, SPAN)
    else:
        share = tl.arange(0, SPAN)
        columns = tl.arange(0, GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
        inside, line = columns < HIDDEN, sums + (row.to(tl.int64) * SHARES + share) * WORDS
        gains = tl.load(gain + columns, inside, 0.0)
        take_turn(CHAINED)
        at = values + row.to(tl.int64) * (COUNT * HIDDEN) + columns
        streams = [tl.load(at + i * HIDDEN, inside, 0.0) for i in (0, 1, 2, 3)]
        parts = [tl.load(line + i, share < SHARES, 0.0) for i in (0, 1, 2, 3)]
        size = tl.rsqrt(tl.sum(tl.load(line + LOGITS, share < SHARES, 0.0)) / (COUNT * HIDDEN) + EPS)
        read = tl.zeros([GROUPS, 128], tl.float32)
        for i in tl.static_range(COUNT):
            logit = tl.sum(parts[i]) * size * tl.load(affine + i) + tl.load(affine + LOGITS + i)
            read += (tl.sigmoid(logit) + FLOOR) * streams[i].to(tl.float32)
        read = read.to(values.dtype.element_ty).to(tl.float32)
        normed = (read * tl.rsqrt(tl.sum(read * read) / HIDDEN + EPS) * gains).to(values.dtype.element_ty)
        if out is not None:
            tl.store(out + row.to(tl.int64) * HIDDEN + columns, normed, inside)
        if FORMAT != "plain":
            store_fp8(normed.to(tl.float32), row, 0, HIDDEN, codes, scales, static_scale, stride, FORMAT, CHAINED)


@triton.jit
def _mix(
    sums: tl.tensor, affine: tl.tensor, writing: tl.tensor, rows: int, EPS: tl.constexpr, FLOOR: tl.constexpr,
    ROUNDS: tl.constexpr, HIDDEN: tl.constexpr, SHARES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A warp has a row. Each share of the mix is a tensor of its own, so that the rounds need no other thread."""
    row, share = (tl.program_id(0) * MIXED_ROWS + tl.arange(0, MIXED_ROWS)).to(tl.int64), tl.arange(0, SPAN)[:, None]
    at, real = sums + (row[None, :] * SHARES + share) * WORDS, (row[None, :] < rows) & (share < SHARES)
    size = tl.rsqrt(tl.sum(tl.load(at + LOGITS, real, 0.0), 0) / (COUNT * HIDDEN) + EPS)
    gates = _logits(at + COUNT, real, size, affine + COUNT)
    mix = [_softmax(_logits(at + i * COUNT, real, size, affine + i * COUNT), FLOOR) for i in (2, 3, 4, 5)]
    for _ in range(ROUNDS - 1):
        mix = _by_columns(mix, FLOOR)
        mix = [_by_line(mix[i], FLOOR) for i in (0, 1, 2, 3)]
    mix, word, line = _by_columns(mix, FLOOR), tl.arange(0, WORDS)[:, None], tl.zeros([WORDS, MIXED_ROWS], tl.float32)
    for j in tl.static_range(COUNT):
        line = tl.where(word == j, 2 * tl.sigmoid(gates[j])[None, :], line)
        for i in tl.static_range(COUNT):
            line = tl.where(word == (i + 1) * COUNT + j, mix[i][j][None, :], line)
    tl.store(writing + row[None, :] * WRITING + word, line, (row[None, :] < rows) & (word < WRITING))


@triton.jit
def _logits(at: tl.tensor, real: tl.tensor, size: tl.tensor, affine: tl.tensor) -> tl.tensor:
    """Four in a row."""
    sums = [tl.sum(tl.load(at + i, real, 0.0), 0) for i in (0, 1, 2, 3)]
    return [sums[i] * size * tl.load(affine + i) + tl.load(affine + LOGITS + i) for i in (0, 1, 2, 3)]


@triton.jit
def _softmax(line: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    top = tl.maximum(tl.maximum(line[0], line[1]), tl.maximum(line[2], line[3]))
    shares = _by_line([tl.exp(line[j] - top) for j in (0, 1, 2, 3)], 0.0)
    return [shares[j] + FLOOR for j in (0, 1, 2, 3)]


@triton.jit
def _by_line(line: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    by = 1 / (line[0] + line[1] + (line[2] + line[3]) + FLOOR)
    return [line[j] * by for j in (0, 1, 2, 3)]


@triton.jit
def _by_columns(mix: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    columns = [_by_line(_column(mix, j), FLOOR) for j in (0, 1, 2, 3)]
    return [_column(columns, i) for i in (0, 1, 2, 3)]


@triton.jit
def _column(mix: tl.tensor, J: tl.constexpr) -> tl.tensor:
    return mix[0][J], mix[1][J], mix[2][J], mix[3][J]
