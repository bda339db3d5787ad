"""The `moray` back end: our own GPU kernels."""

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.moe.batch import Batch
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.portable import TritonExperts


class FusedExperts:
    """Compiles all its kernels when it is built."""

    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        if device.type != "cuda" or spec.dtype != torch.bfloat16:
            raise MorayError(f"--moe-backend moray runs in bfloat16 on a GPU, not in {spec.dtype} on {device.type}")
        self.kernels = TritonExperts(spec, slots, device)
        self.kernels.compile()

    def load(self, slot: int, weights: ExpertWeights) -> None:
        self.kernels.load(slot, weights)

    def record(self, slot: int) -> list[Tensor]:
        return self.kernels.record(slot)

    def forward(self, batch: Batch) -> Tensor:
        return self.kernels.forward(batch)

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        return [max_rows]
