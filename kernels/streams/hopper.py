"""Residual streams on Hopper: the call into csrc/streams/ for few rows, where Triton's kernels mostly wait."""

from ctypes import POINTER, Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.dense.twins import Normed
from moray.kernels.operands import ceil_div
from moray.kernels.streams.fused import FusedStreamOps
from moray.kernels.streams.twins import GPU_COLUMNS, Streams, StreamSpec, StreamWeights
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format

SOURCE = "streams/streams.cu"
MOST_ROWS, MOST_HIDDEN = 512, 7936
GROUP_ROWS, MOST_GROUPS = 8, 4
"""A block that writes has up to so many groups of rows, which share one copy of the projection's weights."""


class _StreamsCall(Structure):
    _fields_ = hopper.fields(
        "values delta more writing projection affine gain sums plain codes scales",
        "rows hidden scale_stride rounds groups",
        "eps floor",
    )


class HopperStreamOps(FusedStreamOps):
    """Its bits differ from Triton's, so it is not for `--deterministic`."""

    def __init__(self, spec: StreamSpec, device: torch.device) -> None:
        super().__init__(spec, deterministic=False)
        self._processors = hopper.processors(device)
        self._launch = hopper.open_library(SOURCE, (), device).moray_streams
        self._launch.restype, self._launch.argtypes = c_char_p, [POINTER(_StreamsCall), c_void_p]

    def _run(
        self, streams: Streams, deltas: tuple[Tensor | None, Tensor | None], weights: StreamWeights, gain: Tensor,
        sums: Tensor, out: Normed, to: InputFormat,
    ) -> None:  # fmt: skip
        spec, values = self.spec, streams.values
        rows, _, hidden = values.shape
        suits = values.dtype == gain.dtype == torch.bfloat16 and to.format in (Format.PLAIN, Format.FP8_GROUP)
        if not (suits and 0 < rows <= MOST_ROWS and hidden <= MOST_HIDDEN):
            return super()._run(streams, deltas, weights, gain, sums, out, to)
        codes, scales = (out.rows.codes, out.rows.scales) if isinstance(out.rows, Fp8Rows) else (None, None)
        tensors = values, *deltas, streams.writing, *weights, gain, sums, out.plain, codes, scales
        stride, groups = 0 if scales is None else scales.stride(0), self._groups(rows, hidden)
        call = _StreamsCall(
            *map(hopper.address, tensors), rows, hidden, stride, spec.rounds, groups, spec.eps, spec.floor
        )
        return hopper.check(self._launch(byref(call), hopper.stream(values.device)))

    def _groups(self, rows: int, hidden: int) -> int:
        """The fewest that leave each block an SM of its own."""
        down = max(self._processors // (hidden // GPU_COLUMNS), 1)
        return min(ceil_div(rows, GROUP_ROWS * down), MOST_GROUPS)
