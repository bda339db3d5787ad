"""Quantisers in Triton, bit for bit those of `moray.quant.quantise`, and their inverse."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.codes import (
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    encode_e2m1,
    encode_e4m3,
    finite_size,
    fp8_scale,
    reciprocal,
)
from moray.kernels.moe import counted
from moray.kernels.moe.counted import find_tile, slot_tiles
from moray.kernels.operands import aligned, ceil_div, raw
from moray.quant.quantise import E2M1_MAX, E4M3_MAX, SMALLEST_PEAK, check_target
from moray.quant.tensor import FP4, FP8, GRAINS, Format, QuantTensor

_ROWS = 8
_WHOLE = 1 << 30  # a grain that spans its dimension
_SCALE_KINDS = dict.fromkeys(FP8, 0) | {Format.MXFP8: 1, Format.MXFP4: 1, Format.NVFP4: 2}  # see `_dequantise_tile`


def quantise(values: Tensor, format: Format, scale: Tensor | None = None, counts: Tensor | None = None) -> QuantTensor:
    """With `counts`, only so many rows of each matrix of `[slots, capacity, cols]`, in a format scaled by row."""
    check_target(format, scale)
    if format is Format.PLAIN:
        return QuantTensor.plain(values)
    values = aligned(values)
    out = QuantTensor.empty(format, values.shape, values.dtype, values.device)
    if format in (Format.FP8_TENSOR, Format.NVFP4):
        if scale is None:
            scale = _tensor_scale(values, E4M3_MAX if format is Format.FP8_TENSOR else E2M1_MAX * E4M3_MAX)
        out.parts[-1].copy_(scale)
    rows, cols = values.shape[-2:]
    tile = 128 if format is Format.FP8_BLOCK else _ROWS
    if not values.numel():
        return out
    grid = (ceil_div(rows, tile) * math.prod(values.shape[:-2]), 1 if format is Format.FP8_ROW else ceil_div(cols, 128))
    operands = (values, raw(out.codes), raw(out.parts[1]), raw(out.parts[-1]))
    if counts is None:
        _quantise[grid](*operands, rows, cols, format.value, tile, num_warps=8 if tile > _ROWS else 4)
    else:
        span = triton.next_power_of_2(len(counts))
        _quantise_counted[_bounded(grid)](*operands, rows, cols, format.value, tile, counts, len(counts), span)
    return out


def _bounded(grid: tuple[int, int]) -> tuple[int, int]:
    return min(grid[0], ceil_div(2 * counted.PROGRAMS, grid[1])), grid[1]


def _tensor_scale(values: Tensor, largest_code: float) -> Tensor:
    """For weights: `[..., 1, 1]` scales that bring each matrix's peak to `largest_code`."""
    rows, cols = values.shape[-2:]
    peaks = torch.full((*values.shape[:-2], 1, 1), SMALLEST_PEAK, device=values.device)
    if values.numel():
        _peak[(ceil_div(rows, _ROWS) * peaks.numel(),)](values, peaks, rows, cols, _ROWS)
    return peaks * (1 / largest_code)


def dequantise(x: QuantTensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    """One compiled kernel serves every format, so a new wire format never compiles while serving.

    With `counts`, only so many rows of each matrix of `[slots, capacity, cols]`.
    """
    if x.scales is None:
        return x.codes.to(dtype)
    out = torch.empty(x.shape, dtype=dtype, device=x.codes.device)
    if out.numel():
        rows, cols = x.shape[-2:]
        matrices = math.prod(x.shape[:-2])
        scales = x.scales.float() if x.format in FP8 else x.scales
        scales = aligned(scales.expand(*x.shape[:-2], 1, 1) if x.format is Format.FP8_TENSOR else scales)
        overall = scales if x.global_scale is None else aligned(x.global_scale.float().expand(*x.shape[:-2], 1, 1))
        kind = _SCALE_KINDS[x.format]
        grains = (grain or _WHOLE for grain in GRAINS[x.format])
        grid = (ceil_div(rows, _ROWS) * matrices, ceil_div(cols, 128))
        tensors = (raw(aligned(x.codes)), scales.view(torch.uint8), overall.view(torch.uint8), out)
        operands = (*tensors, rows, cols, *grains, int(x.format in FP4), kind, _ROWS)
        if counts is None:
            _dequantise[grid](*operands)
        else:
            _dequantise_counted[_bounded(grid)](*operands, counts, len(counts), triton.next_power_of_2(len(counts)))
    return out


@triton.jit
def _tile_rows(rows: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's matrix, and its rows in that matrix."""
    tiles = tl.cdiv(rows, ROWS)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["rows"])
def _peak(values: tl.tensor, peaks: tl.tensor, rows: int, cols: tl.constexpr, ROWS: tl.constexpr) -> None:
    matrix, row = _tile_rows(rows, ROWS)
    real = row < rows
    sizes = tl.zeros([ROWS, 256], tl.float32)
    for start in range(0, cols, 256):
        col = start + tl.arange(0, 256)[None, :]
        tile = tl.load(values + (matrix * rows + row[:, None]) * cols + col, real[:, None] & (col < cols), 0.0)
        sizes = tl.maximum(sizes, finite_size(tile.to(tl.float32)))
    tl.atomic_max(peaks + matrix, tl.max(sizes))


@triton.jit(do_not_specialize=["rows"])
def _quantise(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, rows: int, cols: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    matrix, row = _tile_rows(rows, ROWS)
    _quantise_tile(values, codes, scales, overall, rows, cols, FORMAT, ROWS, matrix, row, rows)


@triton.jit(do_not_specialize=["rows"])
def _quantise_counted(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, rows: int, cols: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, counts: tl.tensor, SLOTS: tl.constexpr, SLOT_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    _, tiles, through = slot_tiles(counts, SLOTS, rows, SLOT_SPAN, ROWS)
    tile, total = tl.program_id(0), tl.sum(tiles)
    while tile < total:
        slot, row = find_tile(tile, tiles, through, ROWS)
        used = tl.minimum(tl.load(counts + slot), rows)
        _quantise_tile(values, codes, scales, overall, rows, cols, FORMAT, ROWS, slot.to(tl.int64), row, used)
        tile += tl.num_programs(0)


@triton.jit
def _quantise_tile(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, rows: int, cols: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, matrix: tl.tensor, row: tl.tensor, used: int,
) -> None:  # fmt: skip
    line, real = (matrix * rows + row)[:, None], (row < used)[:, None]
    col = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    if FORMAT == "fp8_row":
        sizes = tl.zeros([ROWS, 128], tl.float32)
        for start in range(0, cols, 128):
            tile = tl.load(values + line * cols + start + col, real & (start + col < cols), 0.0)
            sizes = tl.maximum(sizes, finite_size(tile.to(tl.float32)))
        scale = fp8_scale(tl.max(sizes, 1, keep_dims=True))
        tl.store(scales + line, scale, real)
        for start in range(0, cols, 128):
            at, inside = line * cols + start + col, real & (start + col < cols)
            tl.store(codes + at, encode_e4m3(tl.load(values + at, inside).to(tl.float32) * reciprocal(scale)), inside)
    else:
        x = tl.load(values + line * cols + col, real & (col < cols), 0.0).to(tl.float32)
        if FORMAT == "fp8_tensor":
            x *= reciprocal(tl.load(scales + matrix))
        elif FORMAT == "fp8_group":
            scale = fp8_scale(tl.max(finite_size(x), 1, keep_dims=True))
            tl.store(scales + line * tl.num_programs(1) + tl.program_id(1), scale, real)
            x *= reciprocal(scale)
        elif FORMAT == "fp8_block":
            scale = fp8_scale(tl.max(finite_size(x)))
            tl.store(scales + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), scale)
            x *= reciprocal(scale)
        else:
            GRAIN: tl.constexpr = 16 if FORMAT == "nvfp4" else 32
            blocks = tl.reshape(x, [ROWS, 128 // GRAIN, GRAIN])
            scale, inverse = _small_scales(tl.max(finite_size(blocks), 2), overall + matrix, FORMAT)
            block = tl.program_id(1) * (128 // GRAIN) + tl.arange(0, 128 // GRAIN)[None, :]
            tl.store(scales + line * (cols // GRAIN) + block, scale, real & (block < cols // GRAIN))
            x = tl.reshape(blocks * inverse[:, :, None], [ROWS, 128])
        if FORMAT == "mxfp4" or FORMAT == "nvfp4":
            low, high = tl.split(tl.reshape(encode_e2m1(x), [ROWS, 64, 2]))
            byte = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
            tl.store(codes + line * (cols // 2) + byte, low | (high << 4), real & (byte < cols // 2))
        else:
            tl.store(codes + line * cols + col, encode_e4m3(x), real & (col < cols))


@triton.jit
def _small_scales(peaks: tl.tensor, overall: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The one-byte scales of blocks with these peaks, and what to multiply their values by."""
    if FORMAT == "nvfp4":
        global_scale = tl.load(overall)
        scale = encode_e4m3(peaks * (1 / 6) * reciprocal(global_scale))
        step = decode_e4m3(scale) * global_scale
        inverse = tl.where(step > 0, reciprocal(step), 0.0)
    else:
        bits = peaks.to(tl.int32, bitcast=True)
        if FORMAT == "mxfp8":
            exponent = tl.minimum(tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, 1), 246)
        else:
            exponent = tl.minimum(tl.maximum(((bits + 0x200000) >> 23) - 2, 1), 252)
        scale, inverse = exponent.to(tl.uint8), ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, inverse


@triton.jit(do_not_specialize=["rows", "row_grain", "col_grain", "four_bit", "kind"])
def _dequantise(
    codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, out: tl.tensor, rows: int, cols: int,
    row_grain: int, col_grain: int, four_bit: int, kind: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    matrix, row = _tile_rows(rows, ROWS)
    _dequantise_tile(
        codes, scales, overall, out, rows, cols, row_grain, col_grain, four_bit, kind, ROWS, matrix, row, rows
    )


@triton.jit(do_not_specialize=["rows", "row_grain", "col_grain", "four_bit", "kind"])
def _dequantise_counted(
    codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, out: tl.tensor, rows: int, cols: int,
    row_grain: int, col_grain: int, four_bit: int, kind: int, ROWS: tl.constexpr,
    counts: tl.tensor, SLOTS: tl.constexpr, SLOT_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    _, tiles, through = slot_tiles(counts, SLOTS, rows, SLOT_SPAN, ROWS)
    tile, total = tl.program_id(0), tl.sum(tiles)
    while tile < total:
        slot, row = find_tile(tile, tiles, through, ROWS)
        matrix, used = slot.to(tl.int64), tl.minimum(tl.load(counts + slot), rows)
        _dequantise_tile(
            codes, scales, overall, out, rows, cols, row_grain, col_grain, four_bit, kind, ROWS, matrix, row, used
        )
        tile += tl.num_programs(0)


@triton.jit
def _dequantise_tile(
    codes: tl.tensor, scales: tl.tensor, overall: tl.tensor, out: tl.tensor, rows: int, cols: int,
    row_grain: int, col_grain: int, four_bit: int, kind: int, ROWS: tl.constexpr,
    matrix: tl.tensor, row: tl.tensor, used: int,
) -> None:  # fmt: skip
    """`kind` is the type of the scales: 0 for float32, 1 for e8m0, 2 for e4m3 under a global scale."""
    line, real = (matrix * rows + row)[:, None], (row < used)[:, None]
    col = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    inside = real & (col < cols)
    if four_bit:
        x = decode_e2m1(tl.load(codes + line * (cols // 2) + col // 2, inside, 0) >> (col % 2 * 4))
    else:
        x = decode_e4m3(tl.load(codes + line * cols + col, inside, 0))
    block = tl.program_id(1) * 128 + tl.arange(0, 8)[None, :] * 16  # no grain is finer than 16
    at = (matrix * tl.cdiv(rows, row_grain) + row[:, None] // row_grain) * tl.cdiv(cols, col_grain) + block // col_grain
    factor = 1.0
    if kind == 0:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)) + at, real & (block < cols), 0.0)
    elif kind == 1:
        scale = decode_e8m0(tl.load(scales + at, real & (block < cols), 0))
    else:
        scale = decode_e4m3(tl.load(scales + at, real & (block < cols), 0))
        factor = tl.load(overall.to(tl.pointer_type(tl.float32)) + matrix)
    x = tl.reshape(tl.reshape(x, [ROWS, 8, 16]) * scale[:, :, None], [ROWS, 128]) * factor
    tl.store(out + line * cols + col, x, inside)
