"""Slots of expert weights in their checkpoint's layout, and the checks on what is put in and run through them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.moe.batch import Batch, ExpertMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.quant.quantise import quantise
from moray.quant.tensor import INT4, Format, QuantTensor

Quantiser = Callable[[Tensor, Format], QuantTensor]


class ExpertStore:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        spec.check()
        self.spec, self.device = spec, device
        self.gate_up = QuantTensor.empty(spec.weights, (slots, 2, spec.inner, spec.hidden), spec.dtype, device)
        self.down = QuantTensor.empty(spec.weights, (slots, 1, spec.hidden, spec.inner), spec.dtype, device)
        self.gate_up_bias = torch.empty(slots, 2, spec.inner, device=device) if spec.bias else None
        self.down_bias = torch.empty(slots, 1, spec.hidden, device=device) if spec.bias else None
        self.static_scales = torch.empty(slots, 2, device=device) if spec.static_scales else None

    def load(self, experts: Mapping[int, ExpertWeights], quantiser: Quantiser = quantise) -> None:
        for slot, weights in experts.items():
            self._load(slot, weights, quantiser)

    def _load(self, slot: int, weights: ExpertWeights, quantiser: Quantiser) -> None:
        check_weights(self.spec, weights)
        gate_up, down = self.gate_up.select(slot), self.down.select(slot)
        targets = (gate_up.select(0), gate_up.select(1), down.select(0))
        for target, source in zip(targets, (weights.gate, weights.up, weights.down), strict=True):
            if source.format is not target.format:
                source = quantiser(source.codes.to(self.device), target.format)
            elif source.format in INT4:
                source = source.to(self.device)  # out of the checkpoint's own layout
            for to, part in zip(target.parts, source.parts, strict=True):
                to.copy_(part)
        if self.gate_up_bias is not None and self.down_bias is not None:
            biases = (weights.gate_bias, weights.up_bias, weights.down_bias)
            for to, bias in zip((*self.gate_up_bias[slot], self.down_bias[slot, 0]), biases, strict=True):
                assert bias is not None
                to.copy_(bias)
        if self.static_scales is not None:
            for to, scale in zip(self.static_scales[slot], (weights.input_scale, weights.inner_scale), strict=True):
                assert scale is not None
                to.copy_(scale.reshape(()))

    def record(self, slot: int) -> list[Tensor]:
        parts = (*self.gate_up.parts, *self.down.parts, self.gate_up_bias, self.down_bias, self.static_scales)
        return [part[slot] for part in parts if part is not None]


def check_weights(spec: ExpertSpec, weights: ExpertWeights) -> None:
    wide, tall = (spec.inner, spec.hidden), (spec.hidden, spec.inner)
    for name, matrix, bias, shape in (
        ("gate", weights.gate, weights.gate_bias, wide),
        ("up", weights.up, weights.up_bias, wide),
        ("down", weights.down, weights.down_bias, tall),
    ):
        if matrix.format not in (Format.PLAIN, spec.weights):
            raise MorayError(f"an expert's {name} projection is {matrix.format}, but the layer holds {spec.weights}")
        if matrix.shape != shape:
            raise MorayError(f"an expert's {name} projection has shape {matrix.shape}, not {shape}")
        matrix.check()
        found = None if bias is None else tuple(bias.shape)
        expected = shape[:1] if spec.bias else None
        if found != expected:
            raise MorayError(f"an expert's {name} bias has shape {found}, not {expected}")
    if spec.static_scales:
        for scale in (weights.input_scale, weights.inner_scale):
            if scale is None or scale.numel() != 1 or not 0 < scale.item() < torch.inf:
                raise MorayError(f"static FP8 activations need one positive scale for each projection, not {scale}")


def most_rows(batch: ExpertMajor) -> int:
    """That may be in use, and at least one."""
    room = batch.x.shape[0] * batch.x.shape[1]
    return room if batch.most_rows is None else max(1, min(batch.most_rows, room))


def check_batch(spec: ExpertSpec, slots: int, batch: Batch) -> None:
    batch.x.check()
    shape = batch.x.shape
    if isinstance(batch, ExpertMajor):
        fits = len(shape) == 3 and shape[0] == slots and batch.counts.shape == (slots,)
    else:
        fits = len(shape) == 2 and batch.slots.shape == batch.weights.shape and len(batch.slots) == shape[0]
    if not fits or shape[-1] != spec.hidden:
        raise MorayError(f"a batch of shape {shape} does not fit its routes, or {slots} slots of width {spec.hidden}")
