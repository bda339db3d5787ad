"""Triton functions between float32 and the small formats, in integer arithmetic so that any GPU gives the same bits."""

import triton
import triton.language as tl


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is 2 ** -9
    codes = tl.where(values == values, tl.where(size < 0.015625, subnormal, normal), 0x7F)
    return (codes | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.int32)
    half = (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def encode_e2m1(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return (codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(values < 0, 8, 0)).to(tl.uint8)


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """Of the low nibble."""
    wide = codes.to(tl.int32)
    half = (((wide & 7) << 9) | ((wide & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def finite_size(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    return tl.where(size < float("inf"), size, 0.0)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    return tl.math.div_rn(tl.zeros_like(values) + 1.0, values)


@triton.jit
def fp8_scale(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 2.0**-100) * (1 / 448)
