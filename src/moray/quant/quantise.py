"""Quantisers in plain torch. `moray.kernels.quantise` gives the same bits.

Every step is one correctly rounded float32 operation, so that any device agrees: values are multiplied by a
scale's reciprocal, never divided by it.
"""

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.quant.tensor import E2M1_VALUES, FP8, GRAINS, INT4, Format, QuantTensor, check_width, scale_shape, spread

E4M3_MAX = 448.0
E2M1_MAX = 6.0
SMALLEST_PEAK = 2.0**-100
"""Peaks count as at least this, which keeps every scale and its reciprocal finite."""


def quantise(values: Tensor, format: Format, scale: Tensor | None = None) -> QuantTensor:
    """Round `[..., rows, cols]` values to the nearest code, ties to even.

    `scale` fixes per-tensor FP8's scale or NVFP4's global scale; values beyond its range saturate.
    NaN and infinity have no say in any scale.
    """
    check_target(format, scale)
    if format is Format.PLAIN:
        return QuantTensor.plain(values)
    check_width(format, values.shape[-1])
    values = values.float()
    if scale is not None:
        scale = values.new_empty(*values.shape[:-2], 1, 1).copy_(scale)
    if format in FP8:
        scales = _peaks(values, format).clamp(min=SMALLEST_PEAK) * (1 / E4M3_MAX) if scale is None else scale
        return QuantTensor(format, to_e4m3(_scaled(values, scales.reciprocal(), format)), scales)
    peaks = _peaks(values, format)
    if format is Format.NVFP4:
        if scale is None:
            scale = _peaks(values, Format.FP8_TENSOR).clamp(min=SMALLEST_PEAK) * (1 / (E2M1_MAX * E4M3_MAX))
        scales = to_e4m3(peaks * (1 / E2M1_MAX) * scale.reciprocal())
        steps = scales.float() * scale
        inverse = torch.where(steps > 0, steps.reciprocal(), 0)
        return QuantTensor(format, pack_nibbles(to_e2m1(_scaled(values, inverse, format))), scales, scale)
    # The power of two that brings the peak into (224, 448] or [3.5, 7), kept where the largest code stays finite.
    bits = peaks.view(torch.int32)
    if format is Format.MXFP8:
        exponents = (((bits + 0x1FFFFF) >> 23) - 8).clamp(1, 246)
    else:
        exponents = (((bits + 0x200000) >> 23) - 2).clamp(1, 252)
    scaled = _scaled(values, ((254 - exponents) << 23).view(torch.float32), format)
    codes = to_e4m3(scaled) if format is Format.MXFP8 else pack_nibbles(to_e2m1(scaled))
    return QuantTensor(format, codes, exponents.to(torch.uint8))


def check_target(format: Format, scale: Tensor | None) -> None:
    if scale is not None and format not in (Format.FP8_TENSOR, Format.NVFP4):
        raise MorayError(f"{format} takes no fixed scale")
    if format in INT4:
        raise MorayError(f"Moray reads {format} from checkpoints, and quantises nothing to it")


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_e2m1(values: Tensor) -> Tensor:
    """One uint8 code a value. NaN becomes zero."""
    size = values.abs()
    codes = (values < 0).to(torch.uint8) << 3
    for code in range(1, len(E2M1_VALUES)):
        midpoint = (E2M1_VALUES[code - 1] + E2M1_VALUES[code]) / 2
        rounds_up = size > midpoint if code % 2 else size >= midpoint  # a tie goes to the even code
        codes += rounds_up
    return codes


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _peaks(values: Tensor, format: Format) -> Tensor:
    """The largest finite magnitude under each scale."""
    shape = scale_shape(format, values.shape)
    if values.numel() == 0:
        return values.new_zeros(shape)
    rows, cols = (grain or size for grain, size in zip(GRAINS[format], values.shape[-2:], strict=True))
    sizes = values.abs().nan_to_num_(0, 0)
    padding = (0, -values.shape[-1] % cols, 0, -values.shape[-2] % rows)  # to whole blocks
    if any(padding):
        sizes = torch.nn.functional.pad(sizes, padding)
    return sizes.reshape(*shape[:-1], rows, shape[-1], cols).amax((-3, -1))


def _scaled(values: Tensor, factors: Tensor, format: Format) -> Tensor:
    return (values * spread(factors, format, values.shape)).contiguous()
