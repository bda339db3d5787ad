"""Experts in plain torch: the CPU back end, and the reference for the kernels."""

import torch
from torch import Tensor

from moray.moe.batch import Batch, ExpertMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights


class TorchExperts:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.weights: list[ExpertWeights | None] = [None] * slots

    def load(self, slot: int, weights: ExpertWeights) -> None:
        self.weights[slot] = weights

    def record(self, slot: int) -> list[Tensor]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        assert not isinstance(batch, ExpertMajor)
        x = batch.x.dequantise(self.spec.dtype)
        out = torch.zeros(x.shape, device=x.device)
        for slot in batch.slots[batch.slots >= 0].unique().tolist():
            rows, choices = (batch.slots == slot).nonzero(as_tuple=True)
            out.index_add_(0, rows, self._expert(slot, x[rows]) * batch.weights[rows, choices, None])
        return out.to(x.dtype)

    def _expert(self, slot: int, x: Tensor) -> Tensor:
        w, clamp = self.weights[slot], self.spec.clamp
        assert w is not None
        linear = torch.nn.functional.linear
        gate = linear(x, w.gate.dequantise(x.dtype), w.gate_bias)
        up = linear(x, w.up.dequantise(x.dtype), w.up_bias)
        if clamp is None:
            inner = torch.nn.functional.silu(gate) * up
        else:
            gate = gate.clamp(max=clamp)
            inner = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-clamp, clamp) + 1)
        return linear(inner, w.down.dequantise(x.dtype), w.down_bias)
