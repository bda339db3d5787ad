"""GQA and MLA layers. Under tensor parallelism each rank has some heads, and yields a partial sum."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import Attention, Heads
from moray.kernels.dense.matmul import invariant_matmul
from moray.kernels.ops import Ops, rotate
from moray.models.layers.linear import Linear
from moray.models.spec import MlaDims

LATENT_EPS = 1e-6  # DeepSeek's inner norms do not follow the config


class PositionInputs(NamedTuple):
    """What attention needs of the positions of one step's rows."""

    rotations: Tensor  # RoPE's table: float32 [rows, cos or sin, pairs]
    slot_mapping: Tensor  # int32 [KV cache groups, rows]
    query_scales: Tensor | None  # [rows, 1, 1], for NoPE layers


@dataclass(frozen=True)
class GroupedAttention:
    """GQA: groups of query heads share a key and a value head."""

    ops: Ops
    layer: int
    qkv_proj: Linear
    o_proj: Linear
    qk_norm: Tensor | None
    eps: float
    sinks: Tensor | None
    use_rope: bool

    def __call__(self, x: Tensor, position_inputs: PositionInputs, attention: Attention) -> Tensor:
        head_dim = 2 * position_inputs.rotations.shape[2]
        qkv = self.qkv_proj(x).view(x.shape[0], -1, head_dim)
        if self.use_rope:
            heads = Heads(self.qk_norm, self.eps, position_inputs.rotations, None, self.sinks)
        else:
            heads = Heads(self.qk_norm, self.eps, None, position_inputs.query_scales, self.sinks)
        return self.o_proj(attention(self.layer, qkv, position_inputs.slot_mapping, heads).flatten(1))


@dataclass(frozen=True)
class LatentAttention:
    """MLA with `kv_b_proj` absorbed: it is applied to the queries and the results, so the cache stays compressed."""

    ops: Ops
    layer: int
    sizes: MlaDims
    qkv_a_proj: Linear  # q_a_proj and kv_a_proj_with_mqa as one
    q_a_layernorm: Tensor
    kv_a_layernorm: Tensor
    q_b_proj: Linear
    k_b_proj: Tensor  # the keys' part of kv_b_proj: [heads, qk_nope_head_dim, kv_lora_rank]
    v_b_proj: Tensor  # the values' part: [heads, kv_lora_rank, v_head_dim]
    o_proj: Linear

    def __call__(self, x: Tensor, position_inputs: PositionInputs, attention: Attention) -> Tensor:
        sizes, num_heads = self.sizes, len(self.k_b_proj)
        rank, rope_dim = sizes.kv_lora_rank, sizes.qk_rope_head_dim
        compressed_q, compressed_kv, k_rot = self.qkv_a_proj(x).split([sizes.q_lora_rank, rank, rope_dim], 1)
        q = self.q_b_proj(self._norm(compressed_q, self.q_a_layernorm)).view(len(x), num_heads, -1)
        q_pass, q_rot = q.split([sizes.qk_nope_head_dim, rope_dim], 2)

        qk = x.new_empty(len(x), num_heads + 1, rank + rope_dim)  # the query heads, and then the one key head
        qk[:, :-1, :rank] = self._per_head(q_pass, self.k_b_proj)
        qk[:, -1, :rank] = self._norm(compressed_kv, self.kv_a_layernorm)
        qk[..., rank:] = rotate(torch.cat([q_rot, k_rot[:, None]], 1), position_inputs.rotations)
        attended = attention(self.layer, qk, position_inputs.slot_mapping, Heads())
        return self.o_proj(self._per_head(attended, self.v_b_proj).flatten(1))

    def _per_head(self, x: Tensor, weights: Tensor) -> Tensor:
        if not self.ops.deterministic:
            return (x.transpose(0, 1) @ weights).transpose(0, 1)
        if x.is_cpu:
            return torch.stack([invariant_matmul(x[:, head], weight.T) for head, weight in enumerate(weights)], 1)
        from moray.kernels.attention.triton import per_head

        return per_head(x, weights)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.add_rms_norm(x.clone(memory_format=torch.contiguous_format), None, weight, LATENT_EPS, 1.0)
