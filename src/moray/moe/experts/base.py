"""What a rank's experts in one layer look like from outside."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.kernels.moe import tiles
from moray.moe.batch import Batch
from moray.quant.tensor import FOUR_BIT, INT4, Format, QuantTensor, check_width


class Scheme(NamedTuple):
    """The formats of a projection's weights and of its inputs."""

    weights: Format = Format.PLAIN
    activations: Format = Format.PLAIN


UNQUANTISED = Scheme()


@dataclass(frozen=True)
class ExpertSpec:
    hidden: int
    inner: int
    """An expert's intermediate size."""
    dtype: torch.dtype
    """Of unquantised weights and of the result."""
    weights: Format = Format.PLAIN
    activations: Format = Format.PLAIN
    """What the inputs of both GEMMs are quantised to."""
    bias: bool = False
    clamp: float | None = None
    """With g = min(gate, clamp), the activation is g * sigmoid(slope * g) * (clip(up, ±clamp) + offset), not SwiGLU."""
    weight_on_input: bool = False
    """Llama 4: in a token-major batch the router's weight scales an expert's input, not its output."""
    static_scales: bool = False
    """Per-tensor FP8 activations take their scales from each expert's record. None is measured over a batch."""
    deterministic: bool = False
    """A row's bits depend on nothing else in the batch, and a token-major sum has the bits of an expert-major one."""
    hopper: bool = True
    """Every GPU of the group is a Hopper."""
    other_layers: tuple[tuple[int, Scheme], ...] = ()
    """In a mixed checkpoint: the MoE layers whose formats are not the usual ones above."""
    dense: Scheme | None = None
    """In a mixed checkpoint: the formats of its FP8 dense layers, which otherwise follow the experts."""
    slope: float = 1.702
    offset: float = 1.0
    """These two count only with `clamp`, and are gpt-oss's unless given."""

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.weights, self.activations)

    def with_scheme(self, scheme: Scheme) -> "ExpertSpec":
        static = scheme.activations is Format.FP8_TENSOR
        return replace(self, weights=scheme.weights, activations=scheme.activations, static_scales=static)

    def in_layer(self, layer: int) -> "ExpertSpec":
        """Layers are counted as in a placement."""
        if not self.other_layers:
            return self
        return replace(self.with_scheme(dict(self.other_layers).get(layer, self.scheme)), other_layers=())

    def takes_hopper_kernels(self, slots: int) -> bool:
        """Whether `--moe-backend moray` runs these experts in CUDA C++, or else in Triton."""
        known = tiles.choose_variant(self.weights, self.activations) is not None
        aligned = self.hidden % 16 == 0 and self.inner % 16 == 0
        return self.hopper and known and aligned and 0 < slots <= tiles.MAX_SLOTS

    def check(self) -> None:
        if self.activations is Format.FP8_BLOCK or self.activations in FOUR_BIT:
            raise MorayError(f"experts cannot quantise their activations to {self.activations}")
        if self.weights in INT4 and self.activations is not Format.PLAIN:
            raise MorayError(f"{self.weights} experts take 16-bit activations, not {self.activations}")
        if self.static_scales != (self.activations is Format.FP8_TENSOR):
            raise MorayError(f"{Format.FP8_TENSOR} activations, and no others, have static scales")
        for format in (self.weights, self.activations):
            check_width(format, self.hidden)
            check_width(format, self.inner)
        for layer, _ in self.other_layers:
            self.in_layer(layer).check()


@dataclass(frozen=True)
class ExpertWeights:
    """One expert as a checkpoint gives it. The tensors may be strided, and on any device."""

    gate: QuantTensor  # [inner, hidden]
    up: QuantTensor  # [inner, hidden]
    down: QuantTensor  # [hidden, inner]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    input_scale: Tensor | None = None
    inner_scale: Tensor | None = None
    """The static scales of the inputs of gate and up, and of down: one number each."""


class Experts(Protocol):
    """Built as `cls(spec, slots, device)`."""

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        """Pack each expert into its slot, in place. Several at once may take less time, and more scratch memory."""

    def record(self, slot: int) -> list[Tensor]:
        """Contiguous views of all that a slot holds. Copying them to another slot's views moves the expert."""

    def forward(self, batch: Batch) -> Tensor:
        """Zero rows are legal. The result is a new tensor, and the batch is left as it was."""

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        """Token counts that between them compile every kernel that the router and `forward` use up to `max_rows`."""
