"""The gates in Triton, a launch each. Their twins are in `ops`."""

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn
from moray.kernels.dense.rows import destination, store_fp8
from moray.kernels.operands import ceil_div
from moray.quant.rows import Activations, Fp8Rows, InputFormat


def by_column(x: Tensor, logits: Tensor, to: InputFormat) -> Activations:
    rows, cols = x.shape
    out = Fp8Rows.empty(rows, cols, to.format, x.device) if to.quantised else x.new_empty(rows, cols)
    _by_column[(rows,)](
        x, logits, None if isinstance(out, Fp8Rows) else out, *destination(out, to),
        cols, triton.next_power_of_2(ceil_div(cols, 128)), num_warps=8, **chained(x.device),
    )  # fmt: skip
    return out


def by_row(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    rows, cols = x.shape
    _by_row[(rows,)](y, x, weight, cols, triton.next_power_of_2(cols), num_warps=4, **chained(x.device))
    return y


@triton.jit(do_not_specialize=["stride"])
def _by_column(
    x: tl.tensor, logits: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor,
    stride: int, FORMAT: tl.constexpr, COLS: tl.constexpr, GROUPS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tl.program_id(0), tl.arange(0, GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
    at, inside = row.to(tl.int64) * COLS + col, col < COLS
    take_turn(CHAINED)
    gate = tl.sigmoid(tl.load(logits + at, inside, 0).to(tl.float32))
    values = (tl.load(x + at, inside, 0).to(tl.float32) * gate).to(x.dtype.element_ty)
    if FORMAT == "plain":
        tl.store(out + at, values, inside)
    else:
        store_fp8(values.to(tl.float32), row, 0, COLS, codes, scales, static_scale, stride, FORMAT, CHAINED)


@triton.jit
def _by_row(
    y: tl.tensor, x: tl.tensor, weight: tl.tensor, COLS: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    col = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * COLS + col, col < COLS
    direction = tl.load(weight + col, inside, 0).to(tl.float32)
    take_turn(CHAINED)
    values = tl.load(y + at, inside, 0)
    gate = tl.sigmoid(tl.sum(tl.load(x + at, inside, 0).to(tl.float32) * direction))
    tl.store(y + at, (values.to(tl.float32) * gate).to(values.dtype), inside)
