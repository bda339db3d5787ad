"""Dense projections."""

from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu and 4 <= len(x) <= 48:  # here the CPU's BLAS is faster with the weight on the left
            y = (self.weight @ x.T).T.contiguous()
            return y if self.bias is None else y + self.bias
        return torch.nn.functional.linear(x, self.weight, self.bias)


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, 1)
        return self.down(torch.nn.functional.silu(gate) * up)
