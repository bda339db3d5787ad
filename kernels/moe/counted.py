"""A Triton copy of the rows of an expert-major buffer that are in use. Its twin is in `resize_rows`."""

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.operands import ceil_div, raw

_PROGRAMS = 1024


def copy_counted(source: Tensor, target: Tensor, counts: Tensor) -> None:
    """Between `[slots, capacity, any]` tensors. The source may be strided; columns that it lacks become zero."""
    slots, capacity, width = target.shape
    if target.numel():
        grid = (slots, min(capacity, ceil_div(_PROGRAMS, slots)))
        line = (source.stride(1), source.stride(2), min(source.shape[2], width), width)
        block = min(triton.next_power_of_2(width), 4096)
        _copy[grid](raw(source), raw(target), counts, capacity, source.stride(0) // line[0], *line, block)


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
