"""What the kernels around latent attention take, and their twins too."""

from typing import NamedTuple

import torch
from torch import Tensor

from moray.quant.matrix import Matrix
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

LATENT_EPS = 1e-6  # DeepSeek's inner norms do not follow the config
GRAIN = 128


class PagedLatents(NamedTuple):
    """One layer's cache, in the order of `layout`. In FP8 it holds each value over `scale`."""

    pages: Tensor
    scale: float = 1.0
    by_rows: bool = False
    """It is `[slots, width]` instead, which suits those who gather single tokens."""


class RowList(NamedTuple):
    """Some of a step's rows. Both parts are int32 on the device, so a graph can take other rows at each replay."""

    rows: Tensor
    real: Tensor  # how many of them are no padding


class HeadWeights(NamedTuple):
    """`kv_b_proj` for the absorbed form, which applies each head's part to its queries and to its results."""

    codes: Tensor  # [heads, key rows and then value rows, kv_lora_rank]: floats, or e4m3 as uint8
    scales: Tensor | None  # float32 [heads, rows, kv_lora_rank / GRAIN]
    key_dim: int

    @staticmethod
    def of(weight: Matrix, heads: int, key_dim: int, dtype: torch.dtype) -> "HeadWeights":
        """It shares the codes of 16-bit and FP8 weights. Others are widened."""
        if weight.bits != 8 or weight.grain % GRAIN:
            return HeadWeights(weight.widen(dtype).view(heads, -1, weight.cols), None, key_dim)
        scales = weight.codes.new_ones(weight.rows, weight.cols // GRAIN, dtype=torch.float32)
        if weight.scales is not None:
            scales *= weight.scales.repeat_interleave(weight.grain // GRAIN, 1)
        if weight.factors is not None:
            scales *= weight.factors[:, None]
        return HeadWeights(weight.codes.view(heads, -1, weight.cols), scales.view(heads, -1, scales.shape[1]), key_dim)

    @property
    def value_dim(self) -> int:
        return self.codes.shape[1] - self.key_dim

    def empty_values(self, q: Tensor, to: InputFormat) -> Activations:
        """For what `project` makes of these queries' results: in the format `to` if it can, and else plain."""
        width = len(self.codes) * self.value_dim
        if to.format is Format.FP8_GROUP and self.value_dim % GRAIN == 0:
            return Fp8Rows.empty(len(q), width, to.format, q.device)
        return q.new_empty(len(q), width)

    def widen(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.codes
        values = self.codes.view(torch.float8_e4m3fn).float()
        return (values * self.scales.repeat_interleave(GRAIN, 2)).to(dtype)
