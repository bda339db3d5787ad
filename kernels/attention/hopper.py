"""Calls into csrc/attention/attention.cu. The twin in torch is `moray.attention.reference`."""

from ctypes import Structure, byref, c_char_p, c_void_p
from typing import NamedTuple

import torch

from moray.kernels import hopper

DECODE_WARPS, DECODE_HEADS, LARGEST_CLUSTER = 8, 8, 8


class PrefillShape(NamedTuple):
    """Of the prefill kernel's tiles."""

    groups: int  # of four warps, each with 64 pairs of a row and a head
    span: int  # keys at a time


SHAPES = {64: PrefillShape(3, 96), 128: PrefillShape(2, 128), 256: PrefillShape(2, 80)}
"""By head size."""


class AttentionCall(Structure):
    _fields_ = hopper.fields(
        "qkv out cache slot_mapping rotations query_scales sinks norms pages pieces tiles partials arrivals",
        "rows heads kv_heads window blocks piece_count tile_count cluster processors settled gathers aligned",
        "scale eps k_inverse v_inverse v_scale",
    )


def defines(dim: int, fp8: bool = False) -> tuple[str, ...]:
    return f"DIM={dim}", f"FP8_CACHE={int(fp8)}", f"GROUPS={SHAPES[dim].groups}", f"SPAN={SHAPES[dim].span}"


class Kernels:
    def __init__(self, dim: int, fp8: bool, device: torch.device) -> None:
        self.processors, self.tile, self._device = hopper.processors(device), 64 * SHAPES[dim].groups, device
        self._attend = hopper.open_library("attention/attention.cu", defines(dim, fp8), device).moray_attend
        self._attend.restype, self._attend.argtypes = c_char_p, [c_void_p, c_void_p]

    def launch(self, call: AttentionCall) -> None:
        hopper.check(self._attend(byref(call), hopper.stream(self._device)))
