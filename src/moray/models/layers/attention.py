"""The dense parts of a layer. Under tensor parallelism each rank has some heads, and yields a partial sum."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import Attention, Heads
from moray.kernels.dense.matmul import invariant_matmul
from moray.kernels.ops import Ops, rotate
from moray.models.layers.linear import Linear
from moray.models.spec import Latent

LATENT_EPS = 1e-6  # DeepSeek's inner norms do not follow the config


class PositionInputs(NamedTuple):
    """Where one step's rows stand, in the forms that attention needs."""

    rotations: Tensor  # float32 [rows, cos or sin, pairs]
    slot_mapping: Tensor  # int32 [page tables, rows]
    query_scales: Tensor | None  # [rows, 1, 1], for the layers that do not rotate


@dataclass(frozen=True)
class GroupedAttention:
    """Groups of query heads share a key and a value head."""

    ops: Ops
    layer: int
    qkv: Linear
    output: Linear
    head_norms: Tensor | None
    eps: float
    sinks: Tensor | None
    rotates: bool

    def __call__(self, x: Tensor, position_inputs: PositionInputs, attention: Attention) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, 2 * position_inputs.rotations.shape[2])
        rotations, scales = (position_inputs.rotations, None) if self.rotates else (None, position_inputs.query_scales)
        heads = Heads(self.head_norms, self.eps, rotations, scales, self.sinks)
        return self.output(attention(self.layer, qkv, position_inputs.slot_mapping, heads).flatten(1))


@dataclass(frozen=True)
class LatentAttention:
    """All heads attend to one compressed row a token: its expansion is applied to the queries and results instead."""

    ops: Ops
    layer: int
    sizes: Latent
    compress: Linear  # to the query's latent, the shared latent, and the rotary key
    query_norm: Tensor
    latent_norm: Tensor
    queries: Linear
    to_latent: Tensor  # [heads, plain_dim, kv_rank]
    from_latent: Tensor  # [heads, kv_rank, value_dim]
    output: Linear

    def __call__(self, x: Tensor, position_inputs: PositionInputs, attention: Attention) -> Tensor:
        sizes = self.sizes
        query, latent, key = self.compress(x).split([sizes.query_rank, sizes.kv_rank, sizes.rotary_dim], 1)
        heads = self.queries(self._norm(query, self.query_norm)).view(len(x), len(self.to_latent), -1)
        plain, rotary = heads.split([sizes.qk_nope_head_dim, sizes.rotary_dim], 2)

        rows = x.new_empty(len(x), len(self.to_latent) + 1, sizes.kv_rank + sizes.rotary_dim)  # the key comes last
        rows[:, :-1, : sizes.kv_rank] = self._per_head(plain, self.to_latent)
        rows[:, -1, : sizes.kv_rank] = self._norm(latent, self.latent_norm)
        rows[..., sizes.kv_rank :] = rotate(torch.cat([rotary, key[:, None]], 1), position_inputs.rotations)
        mixed = attention(self.layer, rows, position_inputs.slot_mapping, Heads())
        return self.output(self._per_head(mixed, self.from_latent).flatten(1))

    def _per_head(self, x: Tensor, weights: Tensor) -> Tensor:
        if not self.ops.deterministic:
            return (x.transpose(0, 1) @ weights).transpose(0, 1)
        if x.is_cpu:
            return torch.stack([invariant_matmul(x[:, head], weight.T) for head, weight in enumerate(weights)], 1)
        from moray.kernels.attention.triton import per_head

        return per_head(x, weights)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.add_rms_norm(x.clone(memory_format=torch.contiguous_format), None, weight, LATENT_EPS, 1.0)
