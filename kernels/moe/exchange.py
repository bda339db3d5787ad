"""Calls into csrc/moe/exchange.cu, whose structures have twins here. Its torch twin is `alltoall`."""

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
_ABORTED = 1
_FORMATS = (Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8, Format.NVFP4)


class ExchangeShape(NamedTuple):
    ranks: int
    slots: int
    top_k: int
    capacity: int
    width: int
    format: Format


class RoundTrip(NamedTuple):
    """What the four calls share."""

    slots: Tensor
    weights: Tensor
    most_tokens: int
    """On any rank. All give the same."""
    batch_rows: int
    """In each slot of the batch, or in all of a token-major one."""
    counts: Tensor
    """To be filled: each slot's count, or a token-major batch's `[rows, top_k]` local slots."""
    batch_weights: Tensor | None
    """To be filled, for a token-major batch."""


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
        *((name, c_void_p) for name in ("rows", "scales", "slots", "weights", "shared_scale")),
        *((name, c_void_p) for name in ("counts", "batch_weights", "stream")),
        *((name, c_int) for name in ("tokens", "most_tokens", "batch_rows", "token_major")),
    )


def _library(device: torch.device) -> ctypes.CDLL:
    return hopper.open_library("moe/exchange.cu", (), device)


def _shape(shape: ExchangeShape) -> _ShapeStruct:
    return _ShapeStruct(*shape[:-1], _FORMATS.index(shape.format))


class Exchange:
    """One rank's end. All ranks make the four calls in order. None blocks the host."""

    @staticmethod
    def heap_bytes(shape: ExchangeShape, device: torch.device) -> int:
        function = _library(device).moray_heap_bytes
        function.restype = c_int64
        return int(function(byref(_shape(shape))))

    def __init__(self, shape: ExchangeShape, rank: int, heaps: Sequence[Tensor], timeout: float, sharers: int) -> None:
        self.shape, self.heaps, self.device = shape, heaps, heaps[rank].device
        self.library = _library(self.device)
        self._missed = torch.zeros(1, dtype=torch.int64, pin_memory=self.device.type == "cuda")
        self._code = c_uint64.from_address(self._missed.data_ptr())  # as `Link.missed` says
        state = torch.zeros(3, dtype=torch.int64, device=self.device)
        self.arrived = state.view(torch.int32)[4:5]
        """`State.owed_count`: how many rows a token-major batch has received."""
        self._tensors = (
            torch.tensor([heap.data_ptr() for heap in heaps], device=self.device),
            heaps[rank],
            state,
            torch.zeros(shape.ranks * shape.capacity * shape.top_k, 4, dtype=torch.int32, device=self.device),
            self._missed,
        )
        # Two blocks fit a multiprocessor. A rank that shares the card may have two kernels there, one of them spinning.
        blocks = 2 * hopper.processors(self.device) // (1 if sharers == 1 else 2 * sharers)
        addresses = (tensor.data_ptr() for tensor in self._tensors)
        self._peers = _Peers(_shape(shape), rank, max(blocks, 1), int(timeout * 1e9), *addresses)

    def send_tokens(self, trip: RoundTrip, x: Tensor, scale: Tensor | None) -> None:
        self._run("send_tokens", trip, aligned(x), shared_scale=scale)

    def receive_tokens(self, trip: RoundTrip, parts: Sequence[Tensor]) -> None:
        """Fills the batch's codes, and perhaps its scales."""
        self._run("receive_tokens", trip, *parts)

    def send_results(self, trip: RoundTrip, y: Tensor) -> None:
        self._run("send_results", trip, aligned(y))

    def receive_results(self, trip: RoundTrip) -> Tensor:
        out = torch.empty(len(trip.slots), self.shape.width, dtype=torch.bfloat16, device=self.device)
        if len(out):
            self._run("receive_results", trip, out)
        return out

    def abort(self) -> None:
        """From any thread. Kernels give up their waits, as they do at a deadline."""
        self._code.value = self._code.value or _ABORTED

    @property
    def aborted(self) -> bool:
        return self._code.value == _ABORTED

    def missed(self) -> tuple[int, str] | None:
        """The rank that let a deadline pass, and in which half."""
        code = self._code.value
        if code <= _ABORTED:
            return None
        return code // 2 - 1, "combine" if code % 2 else "dispatch"

    def _run(
        self, name: str, trip: RoundTrip, rows: Tensor, scales: Tensor | None = None, shared_scale: Tensor | None = None
    ) -> None:
        function = getattr(self.library, f"moray_{name}")
        function.restype = c_char_p
        tensors = rows, scales, trip.slots, trip.weights, shared_scale, trip.counts, trip.batch_weights
        sizes = len(trip.slots), trip.most_tokens, trip.batch_rows, trip.batch_weights is not None
        call = _ExchangeCall(*map(hopper.address, tensors), hopper.stream(self.device), *sizes)
        hopper.check(function(byref(self._peers), byref(call)))
