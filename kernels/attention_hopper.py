"""Calls into csrc/attention.cu. The twin in torch is `moray.attention.reference`."""

import ctypes
from ctypes import Structure, byref, c_char_p, c_float, c_int, c_void_p
from typing import NamedTuple

import torch

from moray.kernels import nvcc

DECODE_WARPS, DECODE_HEADS, LARGEST_CLUSTER = 8, 8, 8


class Shape(NamedTuple):
    """Of the prefill kernel's tiles."""

    groups: int  # of four warps, each with 64 pairs of a row and a head
    span: int  # keys at a time


SHAPES = {64: Shape(3, 96), 128: Shape(2, 128)}
"""By head size."""

_POINTERS = "qkv out cache cache_rows rotations query_scales sinks norms pages pieces tiles partials arrivals"
_INTEGERS = "rows heads kv_heads window blocks piece_count tile_count cluster processors settled aligned"


class Call(Structure):
    _fields_ = tuple(
        (name, kind)
        for names, kind in ((_POINTERS, c_void_p), (_INTEGERS, c_int), ("scale eps", c_float))
        for name in names.split()
    )


def defines(dim: int, fp8: bool = False) -> tuple[str, ...]:
    return f"DIM={dim}", f"FP8_CACHE={int(fp8)}", f"GROUPS={SHAPES[dim].groups}", f"SPAN={SHAPES[dim].span}"


def _open(build: tuple[str, ...], device: torch.device) -> tuple[ctypes.CDLL, int]:
    """The library, and the card's number of multiprocessors."""
    library = nvcc.load("attention.cu", build)
    library.moray_ready.restype = c_char_p
    with torch.cuda.device(device):
        _check(library.moray_ready())
    return library, torch.cuda.get_device_properties(device).multi_processor_count


def _stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))  # the public way makes an object, at every layer


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(f"an attention kernel did not launch: {error.decode()}")


class Kernels:
    def __init__(self, dim: int, fp8: bool, device: torch.device) -> None:
        library, self.processors = _open(defines(dim, fp8), device)
        self.tile, self._device, self._attend = 64 * SHAPES[dim].groups, device, library.moray_attend
        self._attend.restype, self._attend.argtypes = c_char_p, [c_void_p, c_void_p]

    def launch(self, call: Call) -> None:
        _check(self._attend(byref(call), _stream(self._device)))
