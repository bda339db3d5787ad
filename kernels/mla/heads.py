"""Each head's projections on Hopper, at DeepSeek's and GLM's sizes with FP8 weights: calls into csrc/mla/heads.cu."""

from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.hopper import address
from moray.kernels.mla.fused import FusedLatentOps
from moray.kernels.mla.layout import LATENT, WIDTH
from moray.kernels.mla.operands import GRAIN, HeadWeights, RowList
from moray.kernels.operands import ceil_div
from moray.quant.rows import Activations

SOURCE = "mla/heads.cu"
ABSORB_BLOCKS = {128: 4, 192: 2}
"""By the size of a head's keys: how many fit an SM."""
ABSORB_ROWS, PROJECT_ROWS = 64, 32  # in a pass


class _HeadsCall(Structure):
    _fields_ = hopper.fields(
        "source out out_scales codes scales rotations picked picked_count",
        "size heads key_dim value_groups stride slices",
    )


class HopperLatentOps(FusedLatentOps):
    """Other sizes and formats take the Triton kernels."""

    def absorb(self, q: Tensor, weights: HeadWeights, rotations: Tensor, out: Tensor, picked: RowList | None) -> None:
        if not _takes(weights, q) or out.shape[2] != WIDTH:
            super().absorb(q, weights, rotations, out, picked)
        elif len(out):
            share = LATENT // GRAIN // ABSORB_BLOCKS[weights.key_dim]
            call = _call(q, out, weights, picked, len(out), ABSORB_ROWS, share)
            call.rotations, call.stride = rotations.data_ptr(), out.stride(0)
            _launch("moray_absorb", call, q.device)

    def project(self, attended: Tensor, weights: HeadWeights, out: Activations, picked: RowList | None) -> None:
        if not _takes(weights, attended):
            super().project(attended, weights, out, picked)
        elif len(attended):
            target = out if isinstance(out, Tensor) else out.codes
            call = _call(attended, target, weights, picked, len(attended), PROJECT_ROWS, weights.value_dim // GRAIN)
            if not isinstance(out, Tensor):
                call.out_scales, call.stride = out.scales.data_ptr(), out.scales.stride(0)
            _launch("moray_project", call, attended.device)


def _call(
    source: Tensor, out: Tensor, weights: HeadWeights, picked: RowList | None, size: int, rows: int, share: int
) -> _HeadsCall:
    """`share` is the SMs that one slice of a head fills."""
    heads = len(weights.codes)
    tensors = (source, out, None, weights.codes, weights.scales, None, *(picked or (None, None)))
    slices = min(ceil_div(size, rows), max(hopper.processors(source.device) // (heads * share), 1))
    return _HeadsCall(*map(address, tensors), size, heads, weights.key_dim, weights.value_dim // GRAIN, 0, slices)


def _launch(name: str, call: _HeadsCall, device: torch.device) -> None:
    function = getattr(hopper.open_library(SOURCE, (), device), name)
    function.restype = c_char_p
    hopper.check(function(byref(call), c_void_p(hopper.stream(device))))


def _takes(weights: HeadWeights, rows: Tensor) -> bool:
    fits = weights.key_dim in ABSORB_BLOCKS and weights.value_dim % GRAIN == 0 and weights.codes.shape[2] == LATENT
    return fits and weights.scales is not None and rows.dtype == torch.bfloat16
