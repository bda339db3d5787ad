"""Attention sinks as a rescaling of plain attention. Its twin is in `ops`."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _apply_sinks(
    out: tl.tensor, log2_sums: tl.tensor, sinks: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    head = tl.arange(0, BLOCK)[:, None]
    inside = head < HEADS
    index = tl.program_id(0).to(tl.int64) * HEADS + head
    share = tl.sigmoid(tl.load(log2_sums + index, inside, 0) * 0.6931471805599453 - tl.load(sinks + head, inside, 0))
    at = out + index * DIM + tl.arange(0, DIM)[None, :]
    x = tl.load(at, inside, 0)
    tl.store(at, (x.to(tl.float32) * share).to(x.dtype), inside)


def apply_sinks(out: Tensor, log2_sums: Tensor, sinks: Tensor) -> None:
    rows, heads, dim = out.shape
    if rows:
        _apply_sinks[(rows,)](out, log2_sums, sinks, heads, dim, triton.next_power_of_2(heads), num_warps=8)
