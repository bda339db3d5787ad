"""Experts in CUDA C++ for Hopper, over weights that are repacked at load."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moray.kernels.moe import packing, tiles
from moray.kernels.moe.hopper import HopperLayer, Options
from moray.kernels.operands import aligned
from moray.kernels.quantise import dequantise, quantise
from moray.moe.batch import Batch, ExpertMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.store import check_batch, check_weights, most_rows
from moray.quant.tensor import FOUR_BIT, Format, QuantTensor


class HopperExperts:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        spec.check()
        variant = tiles.choose_variant(spec.weights, spec.activations)
        assert variant is not None
        self.spec, self.slots, self.device, self.variant = spec, slots, device, variant
        affine = spec.bias or spec.weights in (*FOUR_BIT, Format.FP8_ROW)
        self.gate_up = packing.allocate(variant, (slots, 2 * spec.inner, spec.hidden), affine, device)
        self.down = packing.allocate(variant, (slots, spec.hidden, spec.inner), affine, device)
        options = Options(
            spec.hidden, spec.inner, spec.clamp, spec.activations is Format.FP8_GROUP, spec.weight_on_input,
            spec.slope, spec.offset,
        )  # fmt: skip
        self.layer = HopperLayer(variant, self.gate_up, self.down, options)

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        batch = list(experts.values())
        for weights in batch:
            check_weights(self.spec, weights)
        gate = self._stack([weights.gate for weights in batch])
        up = self._stack([weights.up for weights in batch])
        down = self._stack([weights.down for weights in batch])
        by_expert = [(weights.gate_bias, weights.up_bias, weights.down_bias) for weights in batch]
        biases = [torch.stack(column) for column in zip(*by_expert, strict=True)] if self.spec.bias else []
        for target, halves, own_biases in ((self.gate_up, [gate, up], biases[:2]), (self.down, [down], biases[2:])):
            for to, part in zip(target, packing.pack(self.variant, halves, own_biases), strict=True):
                if to is not None and part is not None:
                    torch._foreach_copy_([to[slot] for slot in experts], part.unbind())

    def _stack(self, matrices: list[QuantTensor]) -> QuantTensor:
        """On the device, in the layer's format."""
        format, arrived = self.spec.weights, (matrix.to(self.device) for matrix in matrices)
        return QuantTensor.stack([one if one.format is format else quantise(one.codes, format) for one in arrived])

    def record(self, slot: int) -> list[Tensor]:
        return [part[slot] for part in (*self.gate_up, *self.down) if part is not None]

    def compile(self) -> None:
        """Only rows that arrive in a foreign format need Triton."""
        x = QuantTensor.empty(Format.FP8_ROW, (self.slots, 1, self.spec.hidden), self.spec.dtype, self.device)
        dequantise(x, self.spec.dtype)
        dequantise(x, self.spec.dtype, torch.zeros(self.slots, dtype=torch.int32, device=self.device))

    def forward(self, batch: Batch) -> Tensor:
        check_batch(self.spec, self.slots, batch)
        x = batch.x
        if x.codes.numel() == 0:
            return torch.empty(x.shape, dtype=torch.bfloat16, device=self.device)
        if isinstance(batch, ExpertMajor):
            counts = aligned(batch.counts.int())
            return self.layer.expert_major(self._inputs(x, counts), counts, most_rows(batch))
        slots, weights = aligned(batch.slots.int()), batch.weights.float().contiguous()
        return self.layer.token_major(self._inputs(x, None), slots, weights, batch.live)

    def _inputs(self, x: QuantTensor, counts: Tensor | None) -> QuantTensor:
        if x.scales is not None and x.format is self.spec.activations:
            return QuantTensor(x.format, aligned(x.codes), aligned(x.scales.float()))
        return QuantTensor.plain(aligned(dequantise(x, torch.bfloat16, counts)))
