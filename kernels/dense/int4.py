"""The call into csrc/dense/int4.cu, whose structure has a twin here."""

from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.quant.matrix import Matrix

INT4_TOKENS = 32
"""Beyond these, it is quicker to widen the weights once."""


class _Int4Call(Structure):
    _fields_ = hopper.fields("codes zeros scales bias x out", "rows cols grain tokens")


class ThinInt4:
    """For few tokens, over weights that stay packed."""

    def __init__(self, device: torch.device) -> None:
        self._launch = hopper.open_library("dense/int4.cu", (), device).moray_int4_dense
        self._launch.restype, self._launch.argtypes = c_char_p, [c_void_p, c_void_p]

    @staticmethod
    def takes(weight: Matrix) -> bool:
        """Published shapes do, unless TP cuts through a run of 32 columns."""
        if weight.zeros is None or weight.scales is None:
            return False
        return weight.scales.dtype == torch.bfloat16 and weight.grain % 32 == 0

    def __call__(self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
        pointers = map(hopper.address, (weight.codes, weight.zeros, weight.scales, bias, x, out))
        call = _Int4Call(*pointers, weight.rows, weight.cols, weight.grain, len(x))
        hopper.check(self._launch(byref(call), hopper.stream(x.device)))
