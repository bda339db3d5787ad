"""From stored tensors to the parts that one rank keeps: cut for its place in the TP group, and on its device."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.ops import Ops
from moray.models.layers.linear import GroupedLinear, Linear
from moray.moe.experts.base import ExpertSpec
from moray.quant.matrix import Matrix
from moray.quant.tensor import QuantTensor


class Projection(NamedTuple):
    weight: QuantTensor
    bias: Tensor | None
    input_scale: Tensor | None = None
    """Where the checkpoint declares static FP8 activations: a float32 scalar, the factor on the inputs' codes."""


class LayerWeights(NamedTuple):
    """By their names within the layer, less the mixer's module or the block in front, and less a norm's `.weight`."""

    projections: dict[str, Projection]
    vectors: dict[str, Tensor]
    kv_scales: tuple[float, float] | None = None
    """The factors on the codes of keys and of values in an FP8 KV cache. They are equal for MLA."""


@dataclass(frozen=True)
class Parts:
    ops: Ops
    device: torch.device
    formats: ExpertSpec
    """The dense layers follow the experts' type and, unless the checkpoint is mixed, their activations."""
    tp_size: int
    tp_rank: int

    @property
    def dtype(self) -> torch.dtype:
        return self.formats.dtype

    def own(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A compact copy, so that nothing keeps a file mapped or another rank's part alive."""
        return tensor.to(self.device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def own_matrix(self, weight: Matrix) -> Matrix:
        if weight.quantised:
            return weight.map(lambda part: self.own(part, part.dtype))
        return Matrix.plain(self.own(weight.codes))

    def own_heads(self, tensor: Tensor, num_heads: int | None = None) -> Tensor:
        """This TP rank's heads. If `num_heads` is below the TP size, neighbouring ranks take the same one."""
        parts = min(self.tp_size, num_heads or self.tp_size)
        return tensor.tensor_split(parts)[self.tp_rank * parts // self.tp_size]

    def span(self, size: int) -> slice:
        """This TP rank's part of a dimension. Cuts fall on even columns, since 4-bit codes come in pairs."""

        def start_of(tp_rank: int) -> int:
            return size * tp_rank // self.tp_size // 2 * 2

        is_last = self.tp_rank == self.tp_size - 1
        return slice(start_of(self.tp_rank), size if is_last else start_of(self.tp_rank + 1))

    def matrix(self, stored: LayerWeights, name: str) -> Matrix:
        return Matrix.of(stored.projections[name].weight.to(self.device))

    def join(self, *parts: Matrix) -> Matrix:
        return Matrix.join(parts, self.dtype)

    def input_scale(self, stored: LayerWeights, *names: str) -> Tensor | None:
        """Joined projections quantise their input once, so the scale covers the widest."""
        scales = [scale for name in names if (scale := stored.projections[name].input_scale) is not None]
        return torch.stack(scales).max() if scales else None

    def linear(self, weight: Matrix, bias: Tensor | None = None, input_scale: Tensor | None = None) -> Linear:
        return self.owned_linear(self.own_matrix(weight), None if bias is None else self.own(bias), input_scale)

    def owned_linear(self, owned: Matrix, bias: Tensor | None, input_scale: Tensor | None) -> Linear:
        declared = (self.formats.dense or self.formats).activations
        return Linear.of(self.ops.project, owned, bias, self.dtype, declared, input_scale)

    def grouped_linear(self, weight: Matrix, groups: int, input_scale: Tensor | None) -> GroupedLinear:
        whole = self.linear(weight, None, input_scale)
        if kernel := self.ops.project.block_diagonal(whole.weight, groups):
            return GroupedLinear([whole], kernel)
        rows = weight.rows // groups
        runs = (weight.map(itemgetter(slice(start, start + rows))) for start in range(0, weight.rows, rows))
        return GroupedLinear([self.linear(run, None, input_scale) for run in runs], None)

    def output(self, stored: LayerWeights, name: str) -> Linear:
        """A block's last projection. The TP ranks' results are summed, so only the first adds the bias."""
        weight = self.matrix(stored, name)
        bias = stored.projections[name].bias if self.tp_rank == 0 else None
        return self.linear(weight.columns(self.span(weight.cols)), bias, self.input_scale(stored, name))
