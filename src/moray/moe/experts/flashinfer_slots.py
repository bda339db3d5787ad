"""What FlashInfer's experts share: padded slots in a library's layout, and the start-up check against the reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.moe.batch import Batch, ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.reference import TorchExperts
from moray.moe.experts.store import check_batch, check_weights
from moray.moe.transports.base import padded, round_up
from moray.moe.transports.wire import FIXED_SCALE, as_bytes
from moray.quant.quantise import quantise
from moray.quant.tensor import FOUR_BIT, Format, QuantTensor, scale_shape

_TOLERANCES = {Format.PLAIN: 0.03, Format.NVFP4: 0.3}
"""Of the worst row, by the activations' format, as the reference rounds none. A wrong layout is off by about 1."""


class PaddedMatrix(NamedTuple):
    codes: Tensor
    scales: Tensor | None
    bias: Tensor | None

    @staticmethod
    def padded(x: QuantTensor, bias: Tensor | None, rows: int, cols: int) -> "PaddedMatrix":
        scales = x.scales
        if scales is not None:
            scales = scales.float() if x.format is Format.FP8_BLOCK else scales
            scale_rows, scale_cols = scale_shape(x.format, (rows, cols))
            scales = padded(scales, scale_cols, scale_rows, 127)  # which is one in MXFP4, and finite in any format
        bias = None if bias is None else padded(bias.to(x.codes.device, torch.float32)[None], rows)[0]
        return PaddedMatrix(padded(x.codes, cols // 2 if x.format in FOUR_BIT else cols, rows), scales, bias)

    @staticmethod
    def join(halves: Sequence["PaddedMatrix"], *, interleaved: bool) -> "PaddedMatrix":
        def rows(parts: Sequence[Tensor]) -> Tensor:
            joined = torch.stack([as_bytes(part).view(len(part), -1) for part in parts], int(interleaved))
            return joined.view(parts[0].dtype).view(-1, *parts[0].shape[1:])

        codes, scales, biases = zip(*halves, strict=True)
        return PaddedMatrix(rows(codes), *(None if parts[0] is None else rows(parts) for parts in (scales, biases)))

    def named(self, name: str) -> dict[str, Tensor]:
        parts = zip((name, f"{name}_scales", f"{name}_bias"), self, strict=True)
        return {key: part for key, part in parts if part is not None}


class PackedExperts(ABC):
    GRAIN: int
    """Both widths are padded to a multiple of this."""
    EXPERT_MAJOR = False

    @classmethod
    def checked(cls, spec: ExpertSpec, slots: int, device: torch.device) -> Self:
        """The wrong layout of weights gives wrong numbers and no error, so the kernels must first prove themselves."""
        _check(cls, spec, slots, device)
        return cls(spec, slots, device)

    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        self.spec, self.slots, self.device = spec, slots, device
        self.hidden, self.inner = round_up(spec.hidden, self.GRAIN), round_up(spec.inner, self.GRAIN)
        self.quantise: Callable[[Tensor, Format], QuantTensor] = quantise
        self._dequantise: Callable[[QuantTensor, torch.dtype], Tensor] = QuantTensor.dequantise
        if device.type == "cuda":
            from moray.kernels import quantise as kernels

            self.quantise, self._dequantise = kernels.quantise, kernels.dequantise
        self.slope: Tensor | None = None
        self.offset: Tensor | None = None
        self.clamp: Tensor | None = None
        if spec.clamp is not None:  # the kernels take the activation's constants for each slot
            self.slope = torch.full((slots,), spec.slope, dtype=torch.float32, device=device)
            self.offset = torch.full((slots,), spec.offset, dtype=torch.float32, device=device)
            self.clamp = torch.full((slots,), spec.clamp, dtype=torch.float32, device=device)
        example = self._pack(_random_expert(spec, device, 0))
        self.held = {name: part.new_empty(slots, *part.shape) for name, part in example.items()}

    @abstractmethod
    def pack(
        self, gate: PaddedMatrix, up: PaddedMatrix, down: PaddedMatrix, weights: ExpertWeights
    ) -> dict[str, Tensor]:
        """All that one slot holds."""

    @abstractmethod
    def run(self, batch: Batch) -> Tensor:
        """For a batch that has rows."""

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        for slot, weights in experts.items():
            check_weights(self.spec, weights)
            for name, part in self._pack(weights).items():
                self.held[name][slot].copy_(part)

    def record(self, slot: int) -> list[Tensor]:
        return [part[slot : slot + 1] for part in self.held.values()]

    def forward(self, batch: Batch) -> Tensor:
        check_batch(self.spec, self.slots, batch)
        if isinstance(batch, ExpertMajor) != self.EXPERT_MAJOR:
            raise MorayError(f"{type(self).__name__} do not take a batch of type {type(batch).__name__}")
        if batch.x.codes.numel() == 0:
            return torch.empty(batch.x.shape, dtype=self.spec.dtype, device=self.device)
        return self.run(batch)

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        return [1 << power for power in range(min(max_rows, 8192).bit_length())]

    def values(self, x: QuantTensor) -> Tensor:
        return self._dequantise(x, self.spec.dtype)

    def _pack(self, weights: ExpertWeights) -> dict[str, Tensor]:
        stored = (matrix.to(self.device) for matrix in (weights.gate, weights.up, weights.down))
        gate, up, down = (self.quantise(self.values(m), self.spec.weights) if m.scales is None else m for m in stored)
        return self.pack(
            PaddedMatrix.padded(gate, weights.gate_bias, self.inner, self.hidden),
            PaddedMatrix.padded(up, weights.up_bias, self.inner, self.hidden),
            PaddedMatrix.padded(down, weights.down_bias, self.hidden, self.inner),
            replace(weights, gate=gate, up=up, down=down),
        )


def _random_expert(spec: ExpertSpec, device: torch.device, seed: int) -> ExpertWeights:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, size: float) -> Tensor:
        return (torch.randn(shape, generator=generator, device=device) * size).to(spec.dtype)

    shapes = ((spec.inner, spec.hidden, 1), (spec.inner, spec.hidden, 2), (spec.hidden, spec.inner, 1))
    gate, up, down = (QuantTensor.plain(normal(rows, cols, size=size / cols**0.5)) for rows, cols, size in shapes)
    return ExpertWeights(gate, up, down, *(normal(rows, size=0.5) for rows, _, _ in shapes if spec.bias))


@cache
def _check(kind: type[PackedExperts], spec: ExpertSpec, slots: int, device: torch.device) -> None:
    """The first and the last slot, at the model's own shape, with plain rows and rows in the experts' format."""
    experts, reference = kind(spec, slots, device), TorchExperts(replace(spec, activations=Format.PLAIN), 2, device)
    for index, slot in enumerate((0, slots - 1)):
        weights = _random_expert(spec, device, slot)
        experts.load({slot: weights})
        reference.load({index: weights})
    values = torch.randn(6, spec.hidden, generator=torch.Generator().manual_seed(0)).to(device, spec.dtype)
    chosen = torch.tensor([[0, -1], [-1, 1]] * 3, dtype=torch.int32, device=device)
    shares = torch.ones(6, 2, device=device) * (1 if kind.EXPERT_MAJOR else 0.75)
    expected = reference.forward(TokenMajor(QuantTensor.plain(values), chosen, shares)).float()
    for format in {Format.PLAIN, spec.activations}:
        scale = torch.tensor(FIXED_SCALE, device=device) if format is Format.NVFP4 else None
        if kind.EXPERT_MAJOR:
            counts = torch.zeros(slots, dtype=torch.int32, device=device)
            counts[0] = counts[-1] = len(values)
            y = experts.forward(ExpertMajor(quantise(values.repeat(slots, 1, 1), format, scale), counts))
            found = torch.where(chosen[:, :1] == 0, y[0], y[-1])
        else:
            local = torch.where(chosen == 1, slots - 1, chosen)
            found = experts.forward(TokenMajor(quantise(values, format, scale), local, shares))
        error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= _TOLERANCES.get(spec.activations, 0.15):
            raise MorayError(
                f"FlashInfer's {kind.__name__} failed the start-up check: on {spec.weights} weights and {format} "
                f"tokens they are off by {error:.0%} of the reference. --moe-backend moray does without them"
            )
