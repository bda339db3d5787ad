"""Dense projections in Triton, over plain, FP8, NVFP4 or INT4 weights. Their twin is `twins.Projector`.

No tile splits the sum over the columns, so a row's bits are the same whichever tile its step takes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn
from moray.kernels.codes import decode_e2m1, decode_e4m3
from moray.kernels.hopper import is_hopper
from moray.kernels.operands import ceil_div
from moray.quant.matrix import Matrix


class Tile(NamedTuple):
    tokens: int
    rows: int
    cols: tl.constexpr
    warps: int
    stages: int


_HOPPER_TILES = {32: Tile(32, 64, 256, 4, 4), 512: Tile(128, 64, 128, 4, 4), 1 << 30: Tile(256, 128, 64, 8, 4)}
"""By the most tokens that each takes. With fewer than 64 rows, Triton would order the sum differently."""
_ANY_GPU = Tile(64, 64, 64, 4, 3)
_WIDEN = Tile(0, 32, 128, 4, 1)


def gemm(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
    tile = _ANY_GPU
    if is_hopper(x.device):
        tile = next(one for most, one in _HOPPER_TILES.items() if len(x) <= most)
    grid = (ceil_div(len(x), tile.tokens) * ceil_div(weight.rows, tile.rows),)
    _gemm[grid](x, bias, out, len(x), tile.tokens, **matrix_operands(weight, tile))


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    out = weight.codes.new_empty(weight.rows, weight.cols, dtype=dtype)
    _widen[ceil_div(weight.rows, _WIDEN.rows), ceil_div(weight.cols, _WIDEN.cols)](
        out, **matrix_operands(weight, _WIDEN)
    )
    return out


def matrix_operands(weight: Matrix, tile: Tile) -> dict[str, Any]:
    grain = 0 if weight.scales is None else weight.grain
    return {
        "codes": weight.codes, "scales": weight.scales, "factors": weight.factors, "zeros": weight.zeros,
        "rows": weight.rows, "cols": weight.cols,
        "BITS": weight.bits, "GRAIN": grain, "ROWS": tile.rows, "COLS": tile.cols,
        "SPAN": min(grain & -grain, tile.cols),  # the power of two of columns that are sure to share a scale
        "num_warps": tile.warps, "num_stages": tile.stages, **chained(weight.codes.device),
    }  # fmt: skip


@triton.jit
def matrix_values(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, start: int, cols: tl.constexpr,
    BITS: tl.constexpr, GRAIN: tl.constexpr, SPAN: tl.constexpr, COLS: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, COLS]` from column `start` on, without the rows' factors, and zero past the end."""
    line = row.to(tl.int64)[:, None]
    if BITS == 4:
        byte = start // 2 + tl.arange(0, COLS // 2)[None, :]
        pairs = tl.load(codes + line * (cols // 2) + byte, byte < cols // 2, 0)
        if zeros is None:
            values = tl.interleave(decode_e2m1(pairs), decode_e2m1(pairs >> 4))
        else:
            values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    else:
        col = start + tl.arange(0, COLS)[None, :]
        values = tl.load(codes + line * cols + col, col < cols, 0)
        if BITS == 8:
            values = values.to(tl.float8e4nv, bitcast=True).to(tl.float16) if NATIVE_FP8 else decode_e4m3(values)
    if GRAIN:
        first = start + tl.arange(0, COLS // SPAN)[None, :] * SPAN
        block = line * (cols // GRAIN) + first // GRAIN
        found = tl.load(scales + block, first < cols, 0)
        spans = tl.reshape(values, [row.shape[0], COLS // SPAN, SPAN])
        if zeros is not None:
            spans -= tl.load(zeros + block, first < cols, 0).to(tl.float32)[:, :, None]
        elif BITS == 4:
            found = decode_e4m3(found)
        values = tl.reshape(spans * found[:, :, None], [row.shape[0], COLS])
    return values


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: int, TOKENS: tl.constexpr,
    codes: tl.tensor, scales: tl.tensor, factors: tl.tensor, zeros: tl.tensor, rows: int, cols: tl.constexpr,
    BITS: tl.constexpr, GRAIN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that run together cover a block of eight token tiles, which keeps both operands in L2.
    per_block = 8 * tl.cdiv(rows, ROWS)
    block, index = tl.program_id(0) // per_block, tl.program_id(0) % per_block
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - 8 * block, 8)
    token = (8 * block + index % height) * TOKENS + tl.arange(0, TOKENS)
    row = index // height * ROWS + tl.arange(0, ROWS)
    held, line = tl.minimum(row, rows - 1), token.to(tl.int64)[None, :]
    take_turn(CHAINED)
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range((cols + COLS - 1) // COLS):
        col = step * COLS + tl.arange(0, COLS)[:, None]
        inputs = tl.load(x + line * cols + col, (token < tokens)[None, :] & (col < cols), 0)
        values = matrix_values(codes, scales, zeros, held, step * COLS, cols, BITS, GRAIN, SPAN, COLS, CHAINED)
        sums = tl.dot(values.to(inputs.dtype), inputs, sums)
    factor = 1.0 if factors is None else tl.load(factors + held)[:, None]
    offset = 0.0 if bias is None else tl.load(bias + held)[:, None].to(tl.float32)
    # Triton would move a plain addition in front of a sum that takes one step, and only there.
    sums = tl.fma(sums, tl.zeros_like(sums) + factor, tl.zeros_like(sums) + offset)
    tl.store(out + line * rows + row[:, None], sums, (token < tokens)[None, :] & (row < rows)[:, None])


@triton.jit
def _widen(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, factors: tl.tensor, zeros: tl.tensor, rows: int,
    cols: tl.constexpr, BITS: tl.constexpr, GRAIN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    SPAN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)
    start = tl.program_id(1) * COLS
    values = matrix_values(codes, scales, zeros, row, start, cols, BITS, GRAIN, SPAN, COLS, CHAINED).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + row)[:, None]
    take_turn(CHAINED)
    col = start + tl.arange(0, COLS)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * cols + col, values, col < cols)
