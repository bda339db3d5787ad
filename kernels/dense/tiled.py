"""The call into csrc/dense/tiled.cu."""

from ctypes import POINTER, Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.dense.plans import Plan, choose_gated_plan, choose_plan
from moray.kernels.operands import ceil_div
from moray.quant.matrix import Weight
from moray.quant.rows import Activations, Fp8Rows


class _Problem(Structure):
    _fields_ = hopper.fields(
        "codes x scales x_scales factors bias live out out_scales",
        "rows row_bytes tokens scale_stride groups x_scale_stride tile_tokens tile_rows blocks split pair occupancy "
        "parts",
    )


class Tiled:
    """`Fp8Rows` times a `BlockMatrix`, or bfloat16 times a plain `Matrix`."""

    def __init__(self, device: torch.device, deterministic: bool) -> None:
        self._processors, self._deterministic = hopper.processors(device), deterministic
        self._launch = hopper.open_library("dense/tiled.cu", (), device).moray_tiled
        self._launch.restype, self._launch.argtypes = c_char_p, [POINTER(_Problem), c_void_p]

    @staticmethod
    def takes(codes: Tensor) -> bool:
        """TMA needs the rows of operands and results to be multiples of 16 bytes."""
        return len(codes) % 8 == 0 and _row_bytes(codes) % 16 == 0

    def gated_plan(self, tokens: int, weight: Weight) -> Plan | None:
        if self._deterministic or weight.rows % 256 or weight.factors is not None:
            return None
        return choose_gated_plan(tokens, weight.rows, ceil_div(weight.cols, 128), self._processors)

    def __call__(
        self, x: Activations, weight: Weight, bias: Tensor | None, out: Activations,
        live: Tensor | None = None, plan: Plan | None = None, parts: int = 1,
    ) -> None:  # fmt: skip
        """Into `Fp8Rows`, under a `gated_plan`, it writes the SwiGLU of the two halves of the rows.

        With `parts`, the weight is so many matrices, one under the other, and each takes its own run of the columns of
        `x`. Each has a multiple of 128 rows, and of 128 bytes in a row.
        """
        tokens, row_bytes = len(x), _row_bytes(weight.codes)
        if not tokens:
            return
        if plan is None:
            steps = ceil_div(row_bytes, 128)
            plan = choose_plan(
                tokens, weight.rows, steps, self._processors, deterministic=self._deterministic, parts=parts
            )
        operands: tuple[Tensor | None, ...]
        if isinstance(x, Fp8Rows):
            assert weight.scales is not None
            operands = weight.codes, x.codes, weight.scales, x.scales
            strides = weight.scales.stride(0), x.scales.shape[0], x.scales.stride(0)
        else:
            operands, strides = (weight.codes, x, None, None), (0, 0, 0)
        results = (out.codes, out.scales) if isinstance(out, Fp8Rows) else (out, None)
        pointers = map(hopper.address, (*operands, weight.factors, bias, live, *results))
        problem = _Problem(*pointers, weight.rows, row_bytes, tokens, *strides, *plan, parts)
        hopper.check(self._launch(byref(problem), hopper.stream(weight.codes.device)))


def _row_bytes(codes: Tensor) -> int:
    return codes.shape[1] * codes.element_size()
