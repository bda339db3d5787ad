"""Calls into csrc/moe/exchange.cu, whose structures have twins here. Its torch twin is the expert-major `alltoall`."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, byref, c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.operands import aligned
from moray.quant.tensor import Format

WIDTH_GRAIN = 32
_FORMATS = (Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8, Format.NVFP4)


class ExchangeShape(NamedTuple):
    ranks: int
    slots: int
    top_k: int
    capacity: int
    width: int
    format: Format


class _ShapeStruct(Structure):
    _fields_ = tuple((name, c_int) for name in ExchangeShape._fields)


class _Peers(Structure):
    _fields_ = (
        ("shape", _ShapeStruct),
        ("rank", c_int),
        ("blocks", c_int),
        ("timeout", c_uint64),
        *((name, c_void_p) for name in ("heaps", "mine", "state", "owed", "missed")),
    )


class _ExchangeCall(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("rows", "scales", "slots", "weights", "counts", "stream")),
        *((name, c_int) for name in ("tokens", "most_tokens", "batch_rows")),
    )


def _library(device: torch.device) -> ctypes.CDLL:
    return hopper.open_library("moe/exchange.cu", (), device)


def _shape(shape: ExchangeShape) -> _ShapeStruct:
    return _ShapeStruct(*shape[:-1], _FORMATS.index(shape.format))


class Exchange:
    """One rank's end. All ranks make the four calls in order, with the same `most_tokens`. None blocks the host."""

    @staticmethod
    def heap_bytes(shape: ExchangeShape, device: torch.device) -> int:
        function = _library(device).moray_heap_bytes
        function.restype = c_int64
        return int(function(byref(_shape(shape))))

    def __init__(self, shape: ExchangeShape, rank: int, heaps: Sequence[Tensor], timeout: float, sharers: int) -> None:
        self.shape, self.heaps, self.device = shape, heaps, heaps[rank].device
        self.library = _library(self.device)
        self._missed = torch.zeros(1, dtype=torch.int64, pin_memory=self.device.type == "cuda")
        self._tensors = (
            torch.tensor([heap.data_ptr() for heap in heaps], device=self.device),
            heaps[rank],
            torch.zeros(3, dtype=torch.int64, device=self.device),
            torch.zeros(shape.ranks * shape.capacity * shape.top_k, 4, dtype=torch.int32, device=self.device),
            self._missed,
        )
        # Two blocks fit a multiprocessor. A rank that shares the card may have two kernels there, one of them spinning.
        blocks = 2 * hopper.processors(self.device) // (1 if sharers == 1 else 2 * sharers)
        addresses = (tensor.data_ptr() for tensor in self._tensors)
        self._peers = _Peers(_shape(shape), rank, max(blocks, 1), int(timeout * 1e9), *addresses)

    def send_tokens(self, x: Tensor, slots: Tensor, scale: Tensor | None, counts: Tensor, most_tokens: int) -> None:
        self._run("send_tokens", (aligned(x), None, slots, scale, counts), len(x), most_tokens)

    def receive_tokens(self, parts: Sequence[Tensor], counts: Tensor, most_tokens: int) -> None:
        """Fills `[slots, rows, any]` codes and perhaps scales, and the counts that `send_tokens` was given."""
        codes, scales = parts[0], parts[1] if len(parts) > 1 else None
        self._run("receive_tokens", (codes, scales, None, None, counts), 0, most_tokens, codes.shape[1])

    def send_results(self, y: Tensor, most_tokens: int) -> None:
        self._run("send_results", (aligned(y), None, None, None, None), 0, most_tokens)

    def receive_results(self, slots: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty(len(slots), self.shape.width, dtype=torch.bfloat16, device=self.device)
        if len(slots):
            self._run("receive_results", (out, None, slots, weights, None), len(slots))
        return out

    def missed(self) -> tuple[int, str] | None:
        """The rank that let a deadline pass, and in which half."""
        code = c_uint64.from_address(self._missed.data_ptr()).value  # 2 * (1 + rank) + phase, or 0
        if not code:
            return None
        return code // 2 - 1, "combine" if code % 2 else "dispatch"

    def _run(self, name: str, tensors: Sequence[Tensor | None], *sizes: int) -> None:
        function = getattr(self.library, f"moray_{name}")
        function.restype = c_char_p
        call = _ExchangeCall(*map(hopper.address, tensors), hopper.stream(self.device), *sizes)
        hopper.check(function(byref(self._peers), byref(call)))
