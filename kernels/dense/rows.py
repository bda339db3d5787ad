"""Triton kernels that write `Fp8Rows`: the quantiser, and SwiGLU. Their twins are in `twins`."""

import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn
from moray.kernels.codes import encode_e4m3, finite_size, fp8_scale, reciprocal
from moray.kernels.operands import aligned, ceil_div, raw
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

_GROUPS = 16  # of 128 columns, for one program
_GROUPS_A_WARP = 4


def quantise(x: Tensor, to: InputFormat, live: Tensor | None = None) -> Activations:
    return _launch(x, x.shape[1], to, live) if to.quantised else x


def swiglu(gate_up: Tensor, to: InputFormat, clamp: float | None = None) -> Activations:
    return _launch(gate_up, gate_up.shape[1] // 2, to, None, clamp)


def _launch(x: Tensor, cols: int, to: InputFormat, live: Tensor | None, clamp: float | None = None) -> Activations:
    out = Fp8Rows.empty(len(x), cols, to.format, x.device) if to.quantised else x.new_empty(len(x), cols)
    groups = triton.next_power_of_2(ceil_div(cols, 128))
    if to.format is not Format.FP8_ROW:  # whose scale needs the whole row
        groups = min(groups, _GROUPS)
    if len(x):
        _activate[(len(x) * ceil_div(cols, 128 * groups),)](
            aligned(x), None if isinstance(out, Fp8Rows) else out, live, *destination(out, to),
            cols, x.shape[1] != cols, groups, clamp, num_warps=min(max(groups // _GROUPS_A_WARP, 1), 16),
            **chained(x.device),
        )  # fmt: skip
    return out


def destination(out: Activations, to: InputFormat) -> tuple[Tensor | None, Tensor | None, Tensor | None, int, str]:
    """What `store_fp8` takes as `codes, scales, static_scale, stride, FORMAT`. Do not specialise on `stride`."""
    if isinstance(out, Fp8Rows):
        return raw(out.codes), out.scales, to.scale, out.scales.shape[1], to.format.value
    return None, None, None, 0, to.format.value


@triton.jit
def to_codes(values: tl.tensor, scale: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Float32 to e4m3 as uint8. A kernel that is `CHAINED` has `NATIVE_FP8`, which gives the same bits sooner."""
    values *= reciprocal(scale)
    return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if NATIVE_FP8 else encode_e4m3(values)


@triton.jit
def quantise_groups(values: tl.tensor, NATIVE_FP8: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Float32 `[groups, 128]`, of one row or of many, to its codes and `[groups]` scales."""
    scales = fp8_scale(tl.max(finite_size(values), 1))
    return to_codes(values, scales[:, None], NATIVE_FP8), scales


@triton.jit
def store_fp8(
    values: tl.tensor, row: tl.tensor, first_group: int, COLS: tl.constexpr, codes: tl.tensor, scales: tl.tensor,
    static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """Quantises float32 `[groups, 128]` of one row, which are zero from `COLS` on. `fp8_row` needs all its groups."""
    group = first_group + tl.arange(0, values.shape[0])
    col = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    if FORMAT == "fp8_group":
        rounded, scale = quantise_groups(values, NATIVE_FP8)
        tl.store(scales + group * stride + row, scale, group * 128 < COLS)
    else:
        scale = fp8_scale(tl.max(finite_size(values))) if FORMAT == "fp8_row" else tl.load(static_scale)
        rounded = to_codes(values, scale, NATIVE_FP8)
        tl.store(scales + row, scale, first_group == 0)
    # Eight codes to a thread, as its 16-bit values came. Wider stores would first swap them through shared memory.
    at = tl.max_contiguous(row.to(tl.int64) * COLS + col, [1, 8])
    tl.store(codes + at, rounded, col < COLS)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["live"])
def _activate(
    x: tl.tensor, out: tl.tensor, live: tl.tensor, codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor,
    stride: int, FORMAT: tl.constexpr, COLS: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr,
    CLAMP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    PARTS: tl.constexpr = (COLS + 128 * GROUPS - 1) // (128 * GROUPS)
    row, first_group = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * GROUPS
    col = (first_group + tl.arange(0, GROUPS))[:, None] * 128 + tl.arange(0, 128)[None, :]
    line = row.to(tl.int64) * COLS
    take_turn(CHAINED)
    if live is not None:  # noqa: SIM102 (the first is decided when compiling)
        if row >= tl.load(live):
            return
    if GATED:
        gate = tl.load(x + 2 * line + col, col < COLS, 0).to(tl.float32)
        up = tl.load(x + 2 * line + COLS + col, col < COLS, 0).to(tl.float32)
        if CLAMP is not None:  # by selection, so that NaN stays NaN
            gate = tl.where(gate > CLAMP, CLAMP, gate)
            up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
        values = (gate / (1 + tl.exp(-gate)) * up).to(x.dtype.element_ty)
    else:
        values = tl.load(x + line + col, col < COLS, 0)
    if FORMAT == "plain":
        tl.store(out + line + col, values, col < COLS)
    else:
        store_fp8(values.to(tl.float32), row, first_group, COLS, codes, scales, static_scale, stride, FORMAT, CHAINED)
