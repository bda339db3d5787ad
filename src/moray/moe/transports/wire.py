"""Tokens as they travel: quantised by the sender, and for the collectives packed into rows of bytes."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor

WIRE_FORMATS = (Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8, Format.NVFP4)
FIXED_SCALE = 0.25
"""For a layer that brings no scale. NVFP4 then keeps its precision in blocks whose peak is from 0.024 to 672."""


class Wire:
    """A scale that spans tokens is fixed, never measured: rows of all ranks share it, and none affects another."""

    def __init__(self, spec: TransportSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._fixed = torch.full((1, 1), FIXED_SCALE, device=device)
        self._quantise = quantise
        if device.type == "cuda" and spec.format is not Format.PLAIN:
            from moray.kernels.quantise import quantise as kernel

            self._quantise = kernel
        self._row = self.row_parts(QuantTensor.empty(spec.format, (1, spec.hidden), spec.dtype, torch.device("meta")))

    def shared_scale(self, scale: Tensor | None) -> Tensor | None:
        if self.spec.format not in (Format.FP8_TENSOR, Format.NVFP4):
            return None
        return self._fixed if scale is None else scale.view(1, 1)

    def row_parts(self, x: QuantTensor) -> list[Tensor]:
        """The parts that have a row for each token, which are those that travel."""
        if self.spec.format is Format.FP8_TENSOR:
            return [x.codes]
        return x.parts[:2]  # without NVFP4's global scale

    def encode(self, x: Tensor, scale: Tensor | None) -> list[Tensor]:
        return self.row_parts(self._quantise(x, self.spec.format, self.shared_scale(scale)))

    def empty(self, *rows: int) -> list[Tensor]:
        return [torch.empty(*rows, part.shape[1], dtype=part.dtype, device=self.device) for part in self._row]

    def assemble(self, parts: Sequence[Tensor], scale: Tensor | None) -> QuantTensor:
        shared = self.shared_scale(scale)
        if shared is not None:
            parts = [*parts, shared]
        return QuantTensor(self.spec.format, *parts)

    def pack(self, x: Tensor, routes: Routes, scale: Tensor | None) -> Tensor:
        """Each token's slots, weights, codes and scales as one row of bytes, so that one collective carries them."""
        return torch.cat([as_bytes(part) for part in (routes.slots, routes.weights, *self.encode(x, scale))], 1)

    def unpack(self, rows: Tensor, rank: int, scale: Tensor | None) -> TokenMajor:
        types = [torch.int32, torch.float32, *(part.dtype for part in self._row)]
        widths = [self.spec.top_k, self.spec.top_k, *(part.shape[1] for part in self._row)]
        fields = [torch.empty(len(rows), n, dtype=t, device=rows.device) for n, t in zip(widths, types, strict=True)]
        ends = list(accumulate(n * t.itemsize for n, t in zip(widths, types, strict=True)))
        for field, source in zip(fields, rows.tensor_split(ends[:-1], 1), strict=True):
            as_bytes(field).copy_(source)
        slots, weights, *parts = fields
        local = slots - rank * self.spec.slots
        local = torch.where((local >= 0) & (local < self.spec.slots), local, -1)
        return TokenMajor(self.assemble(parts, scale), local, weights)


def as_bytes(x: Tensor) -> Tensor:
    """A view, if `x` is contiguous, whatever strides its dimensions of size 0 or 1 have."""
    shape = (*x.shape[:-1], x.shape[-1] * x.element_size())
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8).view(shape)


def resize_rows(x: Tensor, counts: Tensor, width: int) -> Tensor:
    """`[slots, capacity, any]` as a contiguous tensor of this width, cut or filled with zeros.

    Only the first `counts` rows of each slot are sure to be copied: most of such a buffer is usually empty.
    """
    if x.shape[2] == width and x.is_contiguous():
        return x
    out = x.new_empty(*x.shape[:2], width)
    if x.is_cuda:
        from moray.kernels.moe.counted import copy_counted

        copy_counted(x, out, counts)
    else:
        as_bytes(out).zero_()
        out[..., : x.shape[2]] = x[..., :width]
    return out
