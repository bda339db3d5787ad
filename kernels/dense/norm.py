"""The residual sum and RMS norm in one kernel. Its twin is in `ops`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    scale: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    gain = tl.load(weight + columns, inside, 0)
    take_turn(CHAINED)
    x = tl.load(residual + at, inside, 0)
    if delta is not None:
        x = (x.to(tl.float32) + scale * tl.load(delta + at, inside, 0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * gain.to(tl.float32)
    tl.store(out + at, wide.to(x.dtype), inside)


def add_rms_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: float) -> Tensor:
    rows, hidden = residual.shape
    out = torch.empty_like(residual)
    if rows:
        shape = hidden, triton.next_power_of_2(hidden)
        _add_rms_norm[(rows,)](residual, delta, weight, out, eps, scale, *shape, num_warps=8, **chained(out.device))
    return out
