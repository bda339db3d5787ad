"""The residual sum, RMS norm and quantising in one kernel. Its twin is in `ops`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn
from moray.kernels.dense.rows import destination, store_fp8
from moray.kernels.dense.twins import Delta, Normed
from moray.kernels.operands import ceil_div
from moray.quant.rows import Fp8Rows, InputFormat


@triton.jit(do_not_specialize=["stride"])
def _add_rms_norm(
    residual: tl.tensor, delta: tl.tensor, more: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, scale: float,
    codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, tap: tl.tensor, tap_stride: int,
    FORMAT: tl.constexpr, HIDDEN: tl.constexpr, GROUPS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.arange(0, GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = columns < HIDDEN
    at = row.to(tl.int64) * HIDDEN + columns
    gain = tl.load(weight + columns, inside, 0)
    take_turn(CHAINED)
    x = tl.load(residual + at, inside, 0)
    if delta is not None:
        change = tl.load(delta + at, inside, 0).to(tl.float32)
        if more is not None:
            change += tl.load(more + at, inside, 0).to(tl.float32)
        x = (x.to(tl.float32) + scale * change).to(x.dtype)
        tl.store(residual + at, x, inside)
    if tap is not None:
        tl.store(tap + row.to(tl.int64) * tap_stride + columns, x, inside)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * gain.to(tl.float32)
    normed = wide.to(x.dtype)
    if out is not None:
        tl.store(out + at, normed, inside)
    if FORMAT != "plain":
        store_fp8(normed.to(tl.float32), row, 0, HIDDEN, codes, scales, static_scale, stride, FORMAT, CHAINED)


def add_rms_norm_to(
    residual: Tensor, delta: Delta, weight: Tensor, eps: float, scale: float, to: InputFormat, keep_plain: bool,
    tap: Tensor | None = None,
) -> Normed:  # fmt: skip
    rows, hidden = residual.shape
    assert tap is None or len(tap) >= rows
    if to.quantised:
        quantised = Fp8Rows.empty(rows, hidden, to.format, residual.device)
        out = Normed(quantised, torch.empty_like(residual) if keep_plain else None)
    else:
        plain = torch.empty_like(residual)
        out = Normed(plain, plain)
    deltas = delta if isinstance(delta, tuple) else (delta, None)
    if rows:
        *where, form = destination(out.rows, to)
        _add_rms_norm[(rows,)](
            residual, *deltas, weight, out.plain, eps, scale, *where, tap, 0 if tap is None else tap.stride(0), form,
            hidden, triton.next_power_of_2(ceil_div(hidden, 128)),
            num_warps=16 if hidden > 4096 else 8, **chained(residual.device),
        )  # fmt: skip
    return out
