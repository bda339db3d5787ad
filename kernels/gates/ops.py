"""The gates' torch twins, and the choice by device."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moray.kernels.dense.twins import quantise
from moray.kernels.ops import Ops
from moray.kernels.pointwise import sigmoid
from moray.quant.rows import Activations, InputFormat


def by_column(x: Tensor, logits: Tensor, to: InputFormat) -> Activations:
    """`x * sigmoid(logits)`, both contiguous `[rows, cols]`, as the next layer takes it."""
    return quantise((x.float() * sigmoid(logits.float())).to(x.dtype), to)


def by_row(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`y * sigmoid(x @ weight)` for contiguous `[rows, cols]` and `[cols]`. It may overwrite `y`."""
    return (y.float() * sigmoid((x.float() * weight.float()).sum(1, keepdim=True))).to(y.dtype)


class Gates(NamedTuple):
    by_column: Callable[[Tensor, Tensor, InputFormat], Activations]
    by_row: Callable[[Tensor, Tensor, Tensor], Tensor]

    @staticmethod
    def of(ops: Ops) -> "Gates":
        if not ops.fused:
            return Gates(by_column, by_row)
        from moray.kernels.gates import fused

        return Gates(fused.by_column, fused.by_row)
