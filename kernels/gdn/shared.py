"""What the gated delta net's stepwise and chunked kernels have in common."""

import triton
import triton.language as tl

from moray.kernels.dense.rows import quantise_groups
from moray.kernels.gdn import operands

DIM = tl.constexpr(operands.GPU_HEAD_DIM)
KEPT = tl.constexpr(operands.GPU_TAPS - 1)
"""The rows that a convolution's state keeps."""
WORDS = tl.constexpr(operands.ENTRY_WORDS)
NULL_SLOT = tl.constexpr(operands.NULL_SLOT)
L2_EPS = tl.constexpr(operands.L2_EPS)


@triton.jit
def read_entry(entries: tl.tensor, index: tl.tensor, length: int) -> tuple[tl.tensor, ...]:
    """Of a list of a `DeltaWork`. Past its end, all words are zero."""
    at, inside = entries + index * WORDS, index < length
    return tl.load(at, inside, 0), tl.load(at + 1, inside, 0), tl.load(at + 2, inside, 0), tl.load(at + 3, inside, 0)


@triton.jit
def first_channel(part: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """In a row of `qkvz`, of a value head's query (part 0), key (1), value (2) or gate (3)."""
    key_head = head // (HEADS // KEY_HEADS)
    return tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + (part - 2) * HEADS + head) * DIM


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a slow head's decay.
    return rate * (
        tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    )


@triton.jit
def store_gated(
    mixed: tl.tensor, gate: tl.tensor, gain: tl.tensor, eps: float, rows: tl.tensor, real: tl.tensor, head: tl.tensor,
    out: tl.tensor, scales: tl.tensor, stride: int, HEADS: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm of float32 `[rows, DIM]`. A head is one group of an FP8 result, which has `scales`."""
    factors = tl.rsqrt(tl.sum(mixed * mixed, 1) / DIM + eps)
    values = (mixed * factors[:, None] * gain[None, :] * silu(gate.to(tl.float32))).to(gate.dtype)
    if scales is not None:
        values, group_scales = quantise_groups(values.to(tl.float32), NATIVE_FP8)
        tl.store(scales + head * stride + rows, group_scales, real)
    tl.store(
        out + (rows[:, None].to(tl.int64) * HEADS + head) * DIM + tl.arange(0, DIM)[None, :], values, real[:, None]
    )
