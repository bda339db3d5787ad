"""Codes, scales and their meaning as one value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from moray.errors import MorayError

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Format(StrEnum):
    """How a `[..., rows, cols]` tensor is stored. A value is its code times its scale (times the global scale)."""

    PLAIN = "plain"  # any float type, no scales
    FP8_TENSOR = "fp8_tensor"  # e4m3; float32 scales [..., 1, 1]
    FP8_ROW = "fp8_row"  # e4m3; float32 scales [..., rows, 1]: per channel or per token
    FP8_GROUP = "fp8_group"  # e4m3; float32 scales [..., rows, ceil(cols / 128)]
    FP8_BLOCK = "fp8_block"  # e4m3; float32 scales [..., ceil(rows / 128), ceil(cols / 128)]
    MXFP8 = "mxfp8"  # e4m3; uint8 scales [..., rows, cols / 32] that mean 2 ** (scale - 127)
    MXFP4 = "mxfp4"  # uint8 pairs of e2m1, low nibble first; scales as MXFP8
    NVFP4 = "nvfp4"  # pairs as MXFP4; e4m3 scales [..., rows, cols / 16]; a float32 global scale
    # Pairs as MXFP4, of integers from 0 to 15 that count from 8; float scales [..., rows, ceil(cols / group)]
    INT4_G32 = "int4_g32"
    INT4_G64 = "int4_g64"
    INT4_G128 = "int4_g128"
    # The same, but they count from a zero point: a uint8 for each scale
    UINT4_G32 = "uint4_g32"
    UINT4_G64 = "uint4_g64"
    UINT4_G128 = "uint4_g128"


# The block size: the (rows, cols) that share a scale; None spans the whole dimension.
GRAINS: dict[Format, tuple[int | None, int | None]] = {
    Format.FP8_TENSOR: (None, None),
    Format.FP8_ROW: (1, None),
    Format.FP8_GROUP: (1, 128),
    Format.FP8_BLOCK: (128, 128),
    Format.MXFP8: (1, 32),
    Format.MXFP4: (1, 32),
    Format.NVFP4: (1, 16),
    **dict.fromkeys((Format.INT4_G32, Format.UINT4_G32), (1, 32)),
    **dict.fromkeys((Format.INT4_G64, Format.UINT4_G64), (1, 64)),
    **dict.fromkeys((Format.INT4_G128, Format.UINT4_G128), (1, 128)),
}
FP4 = (Format.MXFP4, Format.NVFP4)
UINT4 = (Format.UINT4_G32, Format.UINT4_G64, Format.UINT4_G128)
INT4 = (Format.INT4_G32, Format.INT4_G64, Format.INT4_G128, *UINT4)
"""With zero points or without. Only a checkpoint's weights have these formats."""
FOUR_BIT = (*FP4, *INT4)
SYMMETRIC_ZERO = 8
FP8 = (Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP, Format.FP8_BLOCK)
"""The formats with e4m3 codes and float32 scales."""
_SCALE_TYPES = {Format.MXFP8: torch.uint8, Format.MXFP4: torch.uint8, Format.NVFP4: torch.float8_e4m3fn}
_FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def check_width(format: Format, cols: int) -> None:
    """The blocks under one-byte scales must be whole, and so must INT4's words. Other last blocks may be partial."""
    grain = GRAINS[format][1] if format in _SCALE_TYPES else 8 if format in INT4 else None
    if grain and cols % grain:
        raise MorayError(f"{format} needs a width that is a multiple of {grain}, not {cols}")


def scale_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    grains = zip(shape[-2:], GRAINS[format], strict=True)
    rows, cols = (1 if grain is None else (size + grain - 1) // grain for size, grain in grains)
    return (*shape[:-2], rows, cols)


def spread(scales: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """One for each block, repeated so that they broadcast over values of this shape."""
    for dim, grain in zip((-2, -1), GRAINS[format], strict=True):
        if grain is not None and grain > 1:
            scales = scales.repeat_interleave(grain, dim).narrow(dim, 0, shape[dim])
    return scales


def unpack_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def unpack_e2m1(codes: Tensor) -> Tensor:
    table = torch.tensor([*E2M1_VALUES, *(-v for v in E2M1_VALUES)], device=codes.device)
    return table[unpack_nibbles(codes).int()]


@dataclass(frozen=True)
class QuantTensor:
    format: Format
    codes: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    zeros: Tensor | None = None

    @staticmethod
    def plain(values: Tensor) -> "QuantTensor":
        return QuantTensor(Format.PLAIN, values)

    @staticmethod
    def empty(format: Format, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "QuantTensor":
        """Uninitialised storage for values of this shape. `dtype` is that of plain values and of INT4's scales."""
        if format is Format.PLAIN:
            return QuantTensor(format, torch.empty(shape, dtype=dtype, device=device))
        check_width(format, shape[-1])
        if format in FOUR_BIT:
            codes = torch.empty((*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
        else:
            codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        scale_type = dtype if format in INT4 else _SCALE_TYPES.get(format, torch.float32)
        scales = torch.empty(scale_shape(format, shape), dtype=scale_type, device=device)
        global_scale = torch.empty((*shape[:-2], 1, 1), device=device) if format is Format.NVFP4 else None
        zeros = torch.empty_like(scales, dtype=torch.uint8) if format in UINT4 else None
        return QuantTensor(format, codes, scales, global_scale, zeros)

    @staticmethod
    def stack(matrices: Sequence["QuantTensor"]) -> "QuantTensor":
        """Of one format and shape, along a new first dimension."""
        parts = {
            name: torch.stack([getattr(matrix, name) for matrix in matrices])
            for name, part in vars(matrices[0]).items()
            if isinstance(part, Tensor)
        }
        return QuantTensor(matrices[0].format, **parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, not of the codes."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.format in FOUR_BIT else 1))

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.global_scale, self.zeros) if part is not None]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "QuantTensor":
        others = (None if part is None else change(part) for part in (self.scales, self.global_scale, self.zeros))
        return QuantTensor(self.format, change(self.codes), *others)

    def to(self, device: torch.device) -> "QuantTensor":
        return self._map(lambda part: part.to(device))

    def select(self, index: int) -> "QuantTensor":
        """A view of one entry of the first dimension, which every part must have."""
        return self._map(lambda part: part[index])

    def check(self) -> None:
        """Refuse codes and scales that are not laid out as the format says."""
        if self.format is Format.PLAIN:
            if self.scales is not None or not self.codes.is_floating_point() or self.codes.element_size() < 2:
                raise MorayError(
                    f"a plain tensor holds floats of 16 bits or more and no scales, not {self.codes.dtype}"
                )
            return
        check_width(self.format, self.shape[-1])
        code_type = torch.uint8 if self.format in FOUR_BIT else torch.float8_e4m3fn
        if self.codes.dtype != code_type or self.scales is None:
            raise MorayError(f"{self.format} needs {code_type} codes with scales; these are {self.codes.dtype}")
        expected = scale_shape(self.format, self.shape)
        shared = self.format is Format.FP8_TENSOR and self.scales.numel() == 1
        if tuple(self.scales.shape) != expected and not shared:
            raise MorayError(
                f"{self.format} values of shape {self.shape} need scales of shape {expected}, "
                f"not {tuple(self.scales.shape)}"
            )
        types = [_SCALE_TYPES[self.format]] if self.format in _SCALE_TYPES else _FLOATS
        if self.scales.dtype not in types:
            raise MorayError(f"{self.format} needs {types[0]} scales, not {self.scales.dtype}")
        has_global_scale = self.global_scale is not None
        if has_global_scale != (self.format is Format.NVFP4):
            raise MorayError(f"nvfp4 and no other format has a global scale; this {self.format} tensor breaks that")
        zeros = None if self.zeros is None else (self.zeros.dtype, tuple(self.zeros.shape))
        if zeros != ((torch.uint8, expected) if self.format in UINT4 else None):
            raise MorayError(
                f"uint4 and no other format has a uint8 zero point a scale; this {self.format} breaks that"
            )

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.scales is None:
            return self.codes.to(dtype)
        if self.format in INT4:
            zeros = SYMMETRIC_ZERO if self.zeros is None else spread(self.zeros, self.format, self.shape)
            values = unpack_nibbles(self.codes).float() - zeros
        else:
            values = unpack_e2m1(self.codes) if self.format in FP4 else self.codes.float()
        scales = torch.exp2(self.scales.float() - 127) if self.scales.dtype == torch.uint8 else self.scales.float()
        values = values * spread(scales, self.format, self.shape)
        return (values if self.global_scale is None else values * self.global_scale).to(dtype)
