"""Residual streams in plain torch: the CPU's path, and the reference for the GPU's."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.dense.matmul import invariant_matmul, matmul
from moray.kernels.dense.twins import Delta, Normed, quantise
from moray.kernels.ops import rms_norm
from moray.kernels.pointwise import sigmoid
from moray.quant.rows import InputFormat

GPU_STREAMS, GPU_COLUMNS = 4, 128
"""The GPU's kernels take that many streams, of a multiple of that width."""


@dataclass(frozen=True)
class StreamSpec:
    count: int
    rounds: int
    """Of Sinkhorn's scaling, which makes the mix among the streams doubly stochastic."""
    floor: float
    """Added to the reading gates, and to the mix and its sums."""
    eps: float
    """Of the RMS norms."""

    @property
    def logits(self) -> int:
        """A gate to read each stream, a gate to write each, and the mix from each to each."""
        return (2 + self.count) * self.count


class StreamWeights(NamedTuple):
    """Of one block. All are float32, except where `StreamOps.pack` says otherwise."""

    projection: Tensor  # [logits, streams * hidden]
    affine: Tensor  # [scale or bias, logits]


@dataclass
class Streams:
    """Of one step's rows."""

    values: Tensor  # [rows, streams, hidden]
    writing: Tensor | None = None
    """float32 `[rows, logits - streams]`: the writing gates and the mix, for the result of the block that read last."""


class StreamOps:
    def __init__(self, spec: StreamSpec, deterministic: bool) -> None:
        self.spec, self.deterministic = spec, deterministic

    def pack(self, projection: Tensor) -> Tensor:
        return projection

    def __call__(
        self, streams: Streams, delta: Delta, weights: StreamWeights, gain: Tensor, to: InputFormat, keep_plain: bool
    ) -> Normed:
        """Write the last block's result to the streams, and read the next block's input from them, normalised."""
        spec, values = self.spec, streams.values
        if delta is not None:
            assert streams.writing is not None
            change = delta[0].float() + delta[1].float() if isinstance(delta, tuple) else delta.float()
            gates, *mix = streams.writing[:, :, None].split(spec.count, 1)
            written = gates * change[:, None]
            for shares, source in zip(mix, values.unbind(1), strict=True):
                written += shares * source[:, None]
            values.copy_(written)
        flat = values.flatten(1).float()
        logits = (invariant_matmul if self.deterministic else matmul)(flat, weights.projection)
        logits = logits * (flat.square().mean(1, keepdim=True) + spec.eps).rsqrt() * weights.affine[0]
        reading, writing, mixing = (logits + weights.affine[1]).tensor_split([spec.count, 2 * spec.count], 1)
        mixing = self._sinkhorn(mixing.reshape(-1, spec.count, spec.count))
        streams.writing = torch.cat([2 * sigmoid(writing), mixing.flatten(1)], 1)
        read = _total((sigmoid(reading) + spec.floor)[:, :, None] * values, 1)[:, 0]
        plain = rms_norm(read.to(values.dtype), gain, spec.eps)
        return Normed(quantise(plain, to), plain if keep_plain or not to.quantised else None)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        floor, mix = self.spec.floor, (logits - logits.amax(2, keepdim=True)).exp()
        mix = mix / _total(mix, 2) + floor
        for axis in [1, 2] * (self.spec.rounds - 1) + [1]:
            mix /= _total(mix, axis) + floor
        return mix


def _total(values: Tensor, axis: int) -> Tensor:
    """From first to last, whatever the batch."""
    parts: tuple[Tensor, ...] = values.split(1, axis)
    return reduce(torch.add, parts)
