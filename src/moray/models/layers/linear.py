"""Dense projections and MLPs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.dense.twins import Projector
from moray.quant.matrix import Matrix, Weight
from moray.quant.rows import Activations, InputFormat
from moray.quant.tensor import FP8, Format

PLAIN = InputFormat()


class Linear(NamedTuple):
    project: Projector
    weight: Weight
    bias: Tensor | None = None
    takes: InputFormat = InputFormat()
    dtype: torch.dtype = torch.bfloat16  # of its results

    @staticmethod
    def of(
        project: Projector,
        weight: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        declared: Format = Format.PLAIN,
        input_scale: Tensor | None = None,
    ) -> "Linear":
        """From contiguous tensors on the device. On a GPU it shares `weight.codes`.

        `declared` and `input_scale` are what the checkpoint says of activations. They count for FP8 weights only.
        """
        if not weight.quantised or weight.bits != 8 or declared not in FP8:
            takes = InputFormat()
        elif input_scale is not None:
            takes = InputFormat(
                Format.FP8_TENSOR, input_scale.to(weight.codes.device, torch.float32, copy=True).view(1)
            )
        elif declared is Format.FP8_GROUP or weight.scales is not None:
            takes = InputFormat(Format.FP8_GROUP)
        else:  # one scale for a whole batch would make a token's result depend on the others
            takes = InputFormat(Format.FP8_ROW)
        return Linear(project, project.pack(weight, takes, dtype), bias, takes, dtype)

    def quantise(self, x: Activations, live: Tensor | None = None) -> Activations:
        """To the format that it takes, unless the kernel before has done that."""
        return self.project.quantise(x, self.takes, live) if isinstance(x, Tensor) else x

    def __call__(self, x: Activations, out: Tensor | None = None, live: Tensor | None = None) -> Tensor:
        """`out` is contiguous. `live` is an int32 on the device: rows from there on are of no interest."""
        x = self.quantise(x, live)
        if isinstance(x, Tensor):
            return self.project(x, self.weight, self.bias, out, live)
        if out is None:
            out = x.codes.new_empty(len(x), self.weight.rows, dtype=self.dtype)
        self.project.scaled(x, self.weight, self.bias, out, live)
        return out


class GroupedLinear(NamedTuple):
    """Block-diagonal: each of several weights, one under the other, takes its own run of the columns."""

    linears: list[Linear]
    """One for each, unless `kernel` takes them all as one."""
    kernel: Callable[[Activations, Tensor], None] | None

    @property
    def takes(self) -> InputFormat:
        """Plain rows do too."""
        return self.linears[0].takes if self.kernel and self.linears[0].takes.format is Format.FP8_GROUP else PLAIN

    def __call__(self, x: Activations) -> Tensor:
        first = self.linears[0]
        if self.kernel is None:
            assert isinstance(x, Tensor)
            runs = zip(self.linears, x.chunk(len(self.linears), 1), strict=True)
            return torch.cat([linear(run.contiguous()) for linear, run in runs], 1)
        out = first.weight.codes.new_empty(len(x), first.weight.rows, dtype=first.dtype)
        self.kernel(first.quantise(x), out)
        return out


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear
    clamp: float | None = None  # of the gate from above, and of `up` from both sides

    @property
    def takes(self) -> InputFormat:
        return self.gate_up.takes

    def __call__(self, x: Activations) -> Tensor:
        gate_up, down, clamp = self
        x = gate_up.quantise(x)
        inner = gate_up.project.gated(x, gate_up.weight, gate_up.bias, down.takes) if clamp is None else None
        if inner is None:
            inner = gate_up.project.swiglu(gate_up(x), down.takes, clamp)
        return down(inner)
