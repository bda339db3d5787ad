"""INT4 in groups as compressed-tensors, GPTQ and AWQ store it: eight codes to an int32, each tool in its own order."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.quant.quantise import pack_nibbles
from moray.quant.tensor import GRAINS, UINT4, QuantTensor, unpack_nibbles

Packing = Literal["compressed-tensors", "gptq", "gptq_v2", "awq"]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight rows."""
_EACH_NIBBLE = 0x11111111


@dataclass(frozen=True, kw_only=True)
class StoredInt4(QuantTensor):
    """Views of a checkpoint's tensors, which cost nothing to make. `to` copies them into the format's own layout.

    Rows come first, whichever way they are stored. `codes` are `[rows, cols / 8]`, or AWQ's `[rows / 8, cols]`; `zeros`
    are `[rows / 8, groups]`.
    """

    name: str
    packing: Packing
    groups: Tensor | None = None
    """GPTQ's `g_idx`: the group of each column."""

    @property
    def shape(self) -> tuple[int, ...]:
        rows, cols = self.codes.shape
        return (8 * rows, cols) if self.packing == "awq" else (rows, 8 * cols)

    def check(self) -> None:
        """Shapes and types were checked as the tensors were read."""

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.to(self.codes.device).dequantise(dtype)

    def to(self, device: torch.device) -> QuantTensor:
        assert self.scales is not None
        if not self.codes.is_meta:
            self._check_values()
        words = self.codes.to(device)
        codes = pack_nibbles(self._by_row(words)) if self.packing == "awq" else words.contiguous().view(torch.uint8)
        zeros = None
        if self.zeros is not None and self.format in UINT4:
            # The first version of GPTQ stores one less, and a zero point of 0 borrows from its neighbour.
            zeros = self._by_row(self.zeros.to(device) + (_EACH_NIBBLE if self.packing == "gptq" else 0))
        return QuantTensor(self.format, codes, self.scales.to(device).contiguous(), zeros=zeros)

    def _by_row(self, words: Tensor) -> Tensor:
        """`[rows / 8, n]` to uint8 `[rows, n]`."""
        nibbles = unpack_nibbles(words.contiguous().flatten().view(torch.uint8)).view(*words.shape, 8).mT
        if self.packing == "awq":
            nibbles = nibbles[:, _AWQ_PLACES]
        return nibbles.flatten(0, 1)[: self.shape[0]].contiguous()

    def _check_values(self) -> None:
        """Symmetric checkpoints' zero points mean 8, whether they say 7 as GPTQ's first version should, or not."""
        if self.zeros is not None and self.format not in UINT4 and (self.zeros != self.zeros[0, 0]).any():
            raise MorayError(f"the zero points of {self.name} vary, but config.json says that it is symmetric")
        grain = GRAINS[self.format][1]
        assert grain is not None
        if self.groups is not None and (self.groups != torch.arange(len(self.groups)) // grain).any():
            raise MorayError(f"{self.name}.g_idx puts its columns in another order (act-order), which is not supported")
