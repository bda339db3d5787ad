"""Experts in Triton: every format, in the checkpoint's layout, with no instruction that only one GPU has."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moray.kernels.moe.grouped_gemm import GroupedProjection, grouped_gemm
from moray.kernels.moe.pairs import Groups, group_pairs, sum_pairs
from moray.kernels.operands import aligned
from moray.kernels.quantise import dequantise, quantise
from moray.moe.batch import Batch, ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.store import ExpertStore, check_batch, most_rows
from moray.quant.tensor import FP8, Format, QuantTensor


class TritonExperts:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        self.spec, self.slots = spec, slots
        self.store = store = ExpertStore(spec, slots, device)
        self.gate_up = GroupedProjection(
            store.gate_up, store.gate_up_bias, spec.clamp, spec.dtype, spec.deterministic, spec.slope, spec.offset
        )
        self.down = GroupedProjection(store.down, store.down_bias, None, spec.dtype, spec.deterministic)

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        self.store.load(experts, quantise)

    def record(self, slot: int) -> list[Tensor]:
        return self.store.record(slot)

    def compile(self) -> None:
        """Run each tile in both layouts on rows that go nowhere: plain, in the activations' format, and in another."""
        spec, device = self.spec, self.store.device
        counts = torch.zeros(self.slots, dtype=torch.int32, device=device)
        foreign = Format.FP8_GROUP if spec.activations is Format.FP8_ROW else Format.FP8_ROW
        for format in (Format.PLAIN, spec.activations, foreign):
            for each in (1, 17):  # pairs a slot
                slots = counts.new_full((1, each * self.slots), -1)
                row = QuantTensor.empty(format, (1, spec.hidden), spec.dtype, device)
                self.forward(TokenMajor(row, slots, slots.float()))
                buffer = QuantTensor.empty(format, (self.slots, each, spec.hidden), spec.dtype, device)
                self.forward(ExpertMajor(buffer, counts))

    def forward(self, batch: Batch) -> Tensor:
        check_batch(self.spec, self.slots, batch)
        device = batch.x.codes.device
        if batch.x.codes.numel() == 0:
            return torch.empty(batch.x.shape, dtype=self.spec.dtype, device=device)
        if isinstance(batch, ExpertMajor):
            groups = Groups(None, aligned(batch.counts.int()), most_rows(batch), capacity=batch.x.shape[1])
            return self._pairs(batch.x, groups, 1, None).view(batch.x.shape)
        slots, weights = aligned(batch.slots.int()), aligned(batch.weights.float())
        groups, top_k = group_pairs(slots, self.slots), slots.shape[1]
        if self.spec.weight_on_input:
            return sum_pairs(self._pairs(batch.x, groups, top_k, weights), slots, None)
        return sum_pairs(self._pairs(batch.x, groups, top_k, None), slots, weights)

    def _pairs(self, x: QuantTensor, groups: Groups, top_k: int, factors: Tensor | None) -> Tensor:
        counts = groups.counts if groups.capacity else None
        inner = grouped_gemm(self._inputs(x, counts), self.gate_up, groups, top_k, factors)
        if groups.capacity:
            inner = inner.view(self.slots, groups.capacity, -1)
        return grouped_gemm(self._round(inner, 1, counts), self.down, groups, 1, None)

    def _inputs(self, x: QuantTensor, counts: Tensor | None) -> QuantTensor:
        if x.scales is None or x.format is not self.spec.activations or self.spec.static_scales:
            return self._round(aligned(dequantise(x, self.spec.dtype, counts)), 0, counts)
        scales = x.scales.float() if x.format in FP8 else x.scales
        return QuantTensor(x.format, aligned(x.codes), aligned(scales))

    def _round(self, x: Tensor, gemm: int, counts: Tensor | None) -> QuantTensor:
        static = self.store.static_scales
        if static is None:
            return quantise(x, self.spec.activations, counts=counts)
        return QuantTensor(Format.FP8_TENSOR, x, aligned(static[:, gemm]))  # the GEMM rounds, under each slot's scale
