"""The `moray` back end: our own GPU kernels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.kernels.hopper import is_hopper
from moray.kernels.moe.tiles import MAX_SLOTS, ROUTER_NARROW_TOKENS
from moray.moe.batch import Batch
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.hopper import HopperExperts
from moray.moe.experts.triton import TritonExperts
from moray.quant.tensor import FP8


class FusedExperts:
    """CUDA C++ on Hopper for the formats that it takes, and Triton otherwise. All is compiled on construction."""

    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        if device.type != "cuda" or spec.dtype != torch.bfloat16:
            raise MorayError(f"--moe-backend moray runs in bfloat16 on a GPU, not in {spec.dtype} on {device.type}")
        if spec.activations in FP8 and torch.cuda.get_device_capability(device) < (8, 9):
            raise MorayError("this GPU has no FP8 tensor cores. Use --moe-activations bf16.")
        kind = HopperExperts if is_hopper(device) and spec.takes_hopper_kernels(slots) else TritonExperts
        if spec.deterministic and kind is TritonExperts and is_hopper(device) and spec.takes_hopper_kernels(1):
            raise MorayError(  # a larger group would run the other kernels
                f"--deterministic takes at most {MAX_SLOTS} slots a rank, not {slots}: raise --expert-parallel-size"
            )
        self.kernels = kind(spec, slots, device)
        self.kernels.compile()

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        self.kernels.load(experts)

    def record(self, slot: int) -> list[Tensor]:
        return self.kernels.record(slot)

    def forward(self, batch: Batch) -> Tensor:
        return self.kernels.forward(batch)

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        """Only the router has kernels left to compile."""
        return sorted({min(max_rows, ROUTER_NARROW_TOKENS), min(max_rows, ROUTER_NARROW_TOKENS + 1)})
