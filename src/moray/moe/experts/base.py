"""What a rank's experts in one layer look like from outside."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moray.moe.batch import Batch
from moray.quant.tensor import Format, QuantTensor


@dataclass(frozen=True)
class ExpertSpec:
    hidden: int
    inner: int
    dtype: torch.dtype
    """Of unquantised weights and of the result."""
    weights: Format = Format.PLAIN
    activations: Format = Format.PLAIN
    """What the inputs of both GEMMs are quantised to."""
    bias: bool = False
    clamp: float | None = None
    """gpt-oss's activation: g = min(gate, clamp); g * sigmoid(1.702 g) * (clip(up, ±clamp) + 1). None is SwiGLU."""


@dataclass(frozen=True)
class ExpertWeights:
    """One expert as a checkpoint gives it. The tensors may be strided, and on any device."""

    gate: QuantTensor  # [inner, hidden]
    up: QuantTensor  # [inner, hidden]
    down: QuantTensor  # [hidden, inner]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Experts(Protocol):
    """Built as `cls(spec, slots, device)`."""

    def load(self, slot: int, weights: ExpertWeights) -> None:
        """Pack one expert into a slot, in place."""

    def record(self, slot: int) -> list[Tensor]:
        """Contiguous views of all that a slot holds. Copying them to another slot's views moves the expert."""

    def forward(self, batch: Batch) -> Tensor:
        """Zero rows are legal. The result is a new tensor, and the batch is left as it was."""
