"""Codes, scales and their meaning as one value."""

from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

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


# The (rows, cols) that share a scale; None spans the whole dimension.
GRAINS: dict[Format, tuple[int | None, int | None]] = {
    Format.FP8_TENSOR: (None, None),
    Format.FP8_ROW: (1, None),
    Format.FP8_GROUP: (1, 128),
    Format.FP8_BLOCK: (128, 128),
    Format.MXFP8: (1, 32),
    Format.MXFP4: (1, 32),
    Format.NVFP4: (1, 16),
}


@dataclass(frozen=True)
class QuantTensor:
    format: Format
    codes: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None

    @staticmethod
    def plain(values: Tensor) -> "QuantTensor":
        return QuantTensor(Format.PLAIN, values)

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.scales is None:
            return self.codes.to(dtype)
        if self.format in (Format.MXFP4, Format.NVFP4):
            table = torch.tensor([*E2M1_VALUES, *(-v for v in E2M1_VALUES)], device=self.codes.device)
            values = table[torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2).int()]
        else:
            values = self.codes.float()
        scales = torch.exp2(self.scales.float() - 127) if self.scales.dtype == torch.uint8 else self.scales.float()
        for dim, grain in zip((-2, -1), GRAINS[self.format], strict=True):
            if grain is not None and grain > 1:
                scales = scales.repeat_interleave(grain, dim).narrow(dim, 0, values.shape[dim])
        values = values * scales
        return (values if self.global_scale is None else values * self.global_scale).to(dtype)
