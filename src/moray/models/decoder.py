"""The forward pass that all families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import Attention
from moray.kernels.ops import Ops
from moray.messages.plan import StepPlan
from moray.models.spec import ModelSpec
from moray.moe.layer import MoeLayer
from moray.moe.transports.base import Transport


class Rows(NamedTuple):
    """One step's input, as int32 on the device."""

    tokens: Tensor
    positions: Tensor
    cache_rows: Tensor  # page * PAGE_SIZE + offset
    real: Tensor  # a scalar: the rows from here on are padding


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu and 4 <= len(x) <= 48:  # here the CPU's BLAS is faster with the weight on the left
            y = (self.weight @ x.T).T.contiguous()
            return y if self.bias is None else y + self.bias
        return torch.nn.functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None
    sinks: Tensor | None
    output: Linear
    moe_norm: Tensor
    moe: MoeLayer


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: Tensor
    rotations: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear

    def forward(self, rows: Rows, attention: Attention, transports: Sequence[Transport], plan: StepPlan) -> Tensor:
        """The final hidden state of each row. With no rows, it still serves the other ranks' tokens."""
        spec, norm = self.spec, self.ops.add_rms_norm
        residual = self.embedding.index_select(0, rows.tokens)
        if spec.embedding_scale != 1:
            residual *= spec.embedding_scale
        delta = None
        for index, layer in enumerate(self.layers):
            x = residual
            if len(residual):
                x = norm(residual, delta, layer.attention_norm, spec.eps, spec.residual_scale)
                delta = self._attend(index, x, rows, attention)
                x = norm(residual, delta, layer.moe_norm, spec.eps, spec.residual_scale)
            delta = layer.moe(x, rows.real, transports[index], plan)
        return norm(residual, delta, self.norm, spec.eps, spec.residual_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        return logits if self.spec.logit_divisor == 1 else logits.div_(self.spec.logit_divisor)

    def _attend(self, index: int, x: Tensor, rows: Rows, attention: Attention) -> Tensor:
        layer, shape = self.layers[index], self.spec.attention
        qkv = layer.qkv(x).view(len(x), -1, shape.head_dim)
        where = rows.positions, rows.cache_rows
        self.ops.rotate_and_store(qkv, self.rotations, where, attention.cache[index], layer.head_norms, self.spec.eps)
        return layer.output(attention(index, qkv[:, : shape.heads], layer.sinks).flatten(1))
