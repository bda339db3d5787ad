"""What every call into csrc/ needs."""

import ctypes
from ctypes import c_char_p, c_float, c_int, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moray.kernels import nvcc


def fields(pointers: str = "", integers: str = "", floats: str = "") -> list[tuple[str, Any]]:
    """A ctypes structure's fields, from names that spaces separate. Their order must be that of the C struct."""
    kinds = ((pointers, c_void_p), (integers, c_int), (floats, c_float))
    return [(name, kind) for names, kind in kinds for name in names.split()]


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def processors(device: torch.device) -> int:
    """The number of SMs."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def stream(device: torch.device) -> int:
    index = torch.cuda.current_device() if device.index is None else device.index
    return int(torch._C._cuda_getCurrentRawStream(index))  # the public way makes an object, at every launch


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(f"a Hopper kernel did not launch: {error.decode()}")


@cache
def open_library(source: str, defines: tuple[str, ...], device: torch.device) -> ctypes.CDLL:
    library = nvcc.load(source, defines)
    library.moray_ready.restype = c_char_p
    with torch.cuda.device(device):
        check(library.moray_ready())
    return library
