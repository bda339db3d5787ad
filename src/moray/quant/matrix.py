"""A dense layer's weight, in a form that can be cut, joined and reordered without rounding it again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moray.quant.tensor import GRAINS, INT4, SYMMETRIC_ZERO, Format, QuantTensor, unpack_e2m1, unpack_nibbles

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Matrix:
    """`[rows, cols]`. A value is its code, less its block's zero point, times its scale and its row's factor."""

    codes: Tensor  # floats, or as uint8: one e4m3, two e2m1 or two integers
    cols: int
    scales: Tensor | None = None  # [rows, blocks]: float32 for FP8, e4m3 as uint8 for NVFP4, any float for INT4
    factors: Tensor | None = None  # float32 [rows]
    zeros: Tensor | None = None  # uint8 [rows, blocks], for all INT4 and nothing else

    @staticmethod
    def plain(values: Tensor) -> "Matrix":
        return Matrix(values, values.shape[1])

    @staticmethod
    def of(stored: QuantTensor) -> "Matrix":
        """From plain values, FP8, NVFP4 or INT4. Scales that span rows are repeated for each."""
        stored = stored.to(stored.codes.device)  # out of a checkpoint's own layout
        if stored.scales is None:
            return Matrix.plain(stored.codes)
        rows, cols = stored.shape
        codes = stored.codes.view(torch.uint8)
        if stored.format is Format.NVFP4:
            assert stored.global_scale is not None
            factors = stored.global_scale.float().view(1).repeat(rows)
            return Matrix(codes, cols, stored.scales.view(torch.uint8), factors)
        height, width = GRAINS[stored.format]
        if stored.format in INT4:
            assert width is not None
            zeros = stored.zeros
            if zeros is None:
                zeros = torch.full_like(stored.scales, SYMMETRIC_ZERO, dtype=torch.uint8)
            grain = math.gcd(width, cols)  # the last group may be partial
            scales, zeros = (_regrain(part, width, grain, 0, cols) for part in (stored.scales, zeros))
            return Matrix(codes, cols, scales, zeros=zeros)
        scales = torch.atleast_2d(stored.scales.float()).repeat_interleave(height or rows, 0)[:rows]
        if width is None or cols <= width:
            return Matrix(codes, cols, factors=scales[:, 0])
        return Matrix(codes, cols, _regrain(scales, width, math.gcd(width, cols), 0, cols))

    @staticmethod
    def join(parts: Sequence["Matrix"], dtype: torch.dtype) -> "Matrix":
        """One under the other. Where a checkpoint stores them in different formats, all are widened to `dtype`."""
        kinds = {(part.bits, part.grain, part.factors is None, part.zeros is None) for part in parts}
        if len(kinds) > 1 or not parts[0].quantised:
            return Matrix.plain(torch.cat([part.widen(dtype) for part in parts]))

        def stack(tensors: list[Tensor | None]) -> Tensor | None:
            present = [tensor for tensor in tensors if tensor is not None]
            return torch.cat(present) if present else None

        scales, factors = stack([part.scales for part in parts]), stack([part.factors for part in parts])
        zeros = stack([part.zeros for part in parts])
        return Matrix(torch.cat([part.codes for part in parts]), parts[0].cols, scales, factors, zeros)

    @property
    def quantised(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def bits(self) -> int:
        return 8 * self.codes.element_size() * self.codes.shape[1] // self.cols

    @property
    def grain(self) -> int:
        """How many columns share a scale."""
        return self.cols if self.scales is None else self.cols // self.scales.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """`change` may pick, reorder or copy the rows of a tensor."""
        others = (None if part is None else change(part) for part in (self.scales, self.factors, self.zeros))
        return Matrix(change(self.codes), self.cols, *others)

    def columns(self, span: slice) -> "Matrix":
        """From one even column to another. A cut through a block makes all blocks smaller."""
        start, stop, _ = span.indices(self.cols)
        grain = math.gcd(self.grain, start, stop)
        scales, zeros = (
            None if part is None else _regrain(part, self.grain, grain, start, stop)
            for part in (self.scales, self.zeros)
        )
        packed = 2 if self.bits == 4 else 1
        return Matrix(self.codes[:, start // packed : stop // packed], stop - start, scales, self.factors, zeros)

    def widen(self, dtype: torch.dtype) -> Tensor:
        if not self.quantised:
            return self.codes.to(dtype)
        if self.zeros is not None:
            values = unpack_nibbles(self.codes).float() - self.zeros.repeat_interleave(self.grain, 1)
        else:
            values = (unpack_e2m1(self.codes) if self.bits == 4 else self.codes.view(E4M3)).float()
        if self.scales is not None:
            scales = self.scales.view(E4M3) if self.scales.dtype == torch.uint8 else self.scales
            values = (values.view(self.rows, -1, self.grain) * scales.float()[..., None]).flatten(1)
        return (values if self.factors is None else values * self.factors[:, None]).to(dtype)


def _regrain(by_block: Tensor, width: int, grain: int, start: int, stop: int) -> Tensor:
    """From one for each `width` columns to one for each `grain` of those from `start` to `stop`."""
    return by_block.repeat_interleave(width // grain, 1)[:, start // grain : stop // grain]


@dataclass(frozen=True)
class BlockMatrix:
    """An FP8 `Matrix` in which each 64 rows by 128 columns share a scale."""

    codes: Tensor
    scales: Tensor  # float32 [steps, rows / 16], padded to any tile. Repeating each scale makes it a 16-byte copy.
    factors: Tensor | None

    @staticmethod
    def of(weight: Matrix) -> "BlockMatrix | None":
        """None if its scales are finer than that. Meta tensors are taken to fit."""
        steps, padded = math.ceil(weight.cols / 128), 4 * math.ceil(weight.rows / 64) + 12
        table = weight.codes.new_ones(steps, padded, dtype=torch.float32)
        if weight.scales is not None:
            repeats = 128 // weight.grain
            blocks = weight.scales[::64, ::repeats]
            spread = blocks.repeat_interleave(64, 0).repeat_interleave(repeats, 1)
            if not table.is_meta and not torch.equal(spread[: weight.rows, : weight.scales.shape[1]], weight.scales):
                return None
            table[:, : 4 * len(blocks)] = blocks.T.repeat_interleave(4, 1)
        return BlockMatrix(weight.codes, table, weight.factors)

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def cols(self) -> int:
        return self.codes.shape[1]


Weight = Matrix | BlockMatrix
"""As a layer keeps it."""
