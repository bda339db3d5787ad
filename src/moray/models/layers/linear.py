"""Dense projections. Their inputs and results are never quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.ops import Project
from moray.kernels.pointwise import silu
from moray.quant.matrix import Matrix


class Linear(NamedTuple):
    project: Project
    weight: Matrix
    bias: Tensor | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.project(x, self.weight, self.bias, out)


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, 1)
        return self.down((silu(gate) if x.is_cpu else torch.nn.functional.silu(gate)) * up)
