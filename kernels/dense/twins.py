"""Dense projections, and what produces their inputs, in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.dense.matmul import invariant_matmul, matmul
from moray.kernels.pointwise import silu
from moray.quant.matrix import Matrix, Weight
from moray.quant.rows import Activations, Fp8Rows, InputFormat

Delta = Tensor | tuple[Tensor, Tensor] | None
"""What a norm adds to the residual first. A pair, such as the routed and the shared experts' results, is summed."""


class Normed(NamedTuple):
    rows: Activations  # in the format that was asked for
    plain: Tensor | None  # the same rows before quantising; None only if they were quantised and not asked for


class Projector:
    """The twin of `GpuProjector`. Rows from `live` on, an int32 on the device, may hold anything and yield anything."""

    def __init__(self, deterministic: bool) -> None:
        self.deterministic = deterministic

    def pack(self, weight: Matrix, takes: InputFormat, dtype: torch.dtype) -> Weight:
        """The form in which a layer keeps its weight. A CPU has no kernel for codes."""
        return Matrix.plain(weight.widen(dtype)) if weight.codes.is_cpu else weight

    def __call__(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None = None, live: Tensor | None = None
    ) -> Tensor:
        """`[rows, in]` to `[rows, out]`."""
        assert isinstance(weight, Matrix)
        y = (invariant_matmul if self.deterministic else matmul)(x, weight.widen(x.dtype))
        y = y if bias is None else y.add_(bias)
        return y if out is None else out.copy_(y)

    def scaled(self, x: Fp8Rows, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor | None) -> None:
        self(x.dequantise(out.dtype), weight, bias, out)

    def gated(self, x: Activations, weight: Weight, bias: Tensor | None, to: InputFormat) -> Activations | None:
        """A projection and `swiglu` in one kernel, or None where two are better."""
        return None

    def block_diagonal(self, weight: Weight, parts: int) -> Callable[[Activations, Tensor], None] | None:
        """One kernel for so many stacked weights, each over its own run of the inputs. None where there is none."""
        return None

    def quantise(self, x: Tensor, to: InputFormat, live: Tensor | None = None) -> Activations:
        return quantise(x, to)

    def swiglu(self, gate_up: Tensor, to: InputFormat, clamp: float | None = None) -> Activations:
        gate, up = gate_up.float().chunk(2, 1)
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        return quantise((silu(gate) * up).to(gate_up.dtype), to)


def quantise(x: Tensor, to: InputFormat) -> Activations:
    return Fp8Rows.of(x, to) if to.quantised else x
