"""Triton code that visits only those rows of an expert-major buffer that are in use."""

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.operands import ceil_div, raw

PROGRAMS = 1024
"""The most that share the work on a buffer, whatever its capacity."""


def copy_counted(source: Tensor, target: Tensor, counts: Tensor) -> None:
    """Between `[slots, capacity, any]` tensors. The source may be strided; columns that it lacks become zero.

    Its twin is in `resize_rows`.
    """
    slots, capacity, width = target.shape
    if target.numel():
        grid = (slots, min(capacity, ceil_div(PROGRAMS, slots)))
        line = (source.stride(1), source.stride(2), min(source.shape[2], width), width)
        block = min(triton.next_power_of_2(width), 4096)
        _copy[grid](raw(source), raw(target), counts, capacity, source.stride(0) // line[0], *line, block)


@triton.jit
def slot_tiles(
    counts: tl.tensor, slots: int, most: int, SLOT_SPAN: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each slot: its rows in use, the tiles of ROWS that they fill, and those tiles with all before them."""
    every = tl.arange(0, SLOT_SPAN)
    sizes = tl.maximum(tl.minimum(tl.load(counts + every, every < slots, 0), most), 0)
    tiles = tl.cdiv(sizes, ROWS)
    return sizes, tiles, tl.cumsum(tiles, 0)


@triton.jit
def find_tile(tile: tl.tensor, tiles: tl.tensor, through: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its slot, and the places of its rows in that slot."""
    before = through <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["capacity", "slot_rows"])
def _copy(
    source: tl.tensor, target: tl.tensor, counts: tl.tensor, capacity: int, slot_rows: int,
    ROW_STRIDE: tl.constexpr, COL_STRIDE: tl.constexpr, SHARED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1)
    count = tl.minimum(tl.load(counts + slot), capacity)
    while row < count:
        for start in range(0, WIDTH, BLOCK):
            col = start + tl.arange(0, BLOCK)
            values = tl.load(source + (slot * slot_rows + row) * ROW_STRIDE + col * COL_STRIDE, col < SHARED, 0)
            tl.store(target + (slot * capacity + row) * WIDTH + col, values, col < WIDTH)
        row += tl.num_programs(1)
