"""MLA: all heads share one compressed latent a token, which `kv_b_proj` turns into their keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Heads, LatentLayer, LatentStep
from moray.kernels.dense.twins import Normed
from moray.kernels.hopper import is_hopper
from moray.kernels.mla.operands import HeadWeights, PagedLatents
from moray.kernels.mla.twins import LatentOps
from moray.kernels.ops import Ops
from moray.models.layers.linear import Linear
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.mixers.base import PLAIN, MixerInputs, MixerTensors
from moray.quant.matrix import Matrix
from moray.quant.rows import InputFormat


@dataclass(frozen=True)
class MlaSpec:
    """The sizes are named as in config.json."""

    heads: int
    q_lora_rank: int  # 0 if the queries have no latent, and come straight from `q_proj`
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    rope_interleave: bool
    """RoPE rotates neighbouring columns together, rather than two halves."""
    layer_type = "full_attention"

    @property
    def cache(self) -> AttentionSpec:
        """With `kv_b_proj` absorbed, it is attention over one KV head: the compressed KV, followed by the RoPE key."""
        width = self.kv_lora_rank + self.qk_rope_head_dim
        return AttentionSpec(self.heads, 1, width, self.scale, (None,), latent=self.kv_lora_rank)

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def tensors(self, hidden: int) -> MixerTensors:
        heads = self.heads
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            shapes = {"q_a_proj": (self.q_lora_rank, hidden), "q_b_proj": (queries, self.q_lora_rank)}
            norms = {"q_a_layernorm": self.q_lora_rank}
        else:
            shapes, norms = {"q_proj": (queries, hidden)}, {}
        shapes |= {
            "kv_a_proj_with_mqa": (self.kv_lora_rank + self.qk_rope_head_dim, hidden),
            "kv_b_proj": (heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            "o_proj": (hidden, heads * self.v_head_dim),
        }
        return MixerTensors("self_attn", shapes, norms=norms | {"kv_a_layernorm": self.kv_lora_rank})

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> "LatentAttention":
        nope_dim, rope_dim = self.qk_nope_head_dim, self.qk_rope_head_dim
        q_name = "q_b_proj" if self.q_lora_rank else "q_proj"
        q_b_proj = parts.matrix(stored, q_name)
        kv_a_proj = parts.matrix(stored, "kv_a_proj_with_mqa")
        if not self.rope_interleave:
            q_b_proj = q_b_proj.map(lambda rows: _interleave(rows, nope_dim + rope_dim, rope_dim))
            kv_a_proj = kv_a_proj.map(lambda rows: _interleave(rows, len(rows), rope_dim))
        if self.q_lora_rank:
            joined = parts.join(parts.matrix(stored, "q_a_proj"), kv_a_proj)
            qkv_a_proj = parts.linear(joined, None, parts.input_scale(stored, "q_a_proj", "kv_a_proj_with_mqa"))
            q_norm = stored.vectors["q_a_layernorm"]
        else:
            qkv_a_proj = parts.linear(kv_a_proj, None, parts.input_scale(stored, "kv_a_proj_with_mqa"))
            q_norm = torch.empty(0)

        kv_b_weight = parts.own_matrix(parts.matrix(stored, "kv_b_proj").map(parts.own_heads))
        kv_b_proj = parts.owned_linear(kv_b_weight, None, parts.input_scale(stored, "kv_b_proj"))
        heads, dtype = self.heads // parts.tp_size, parts.dtype
        on_cpu = parts.device.type == "cpu"  # where the layer has widened its weight
        whole = kv_b_proj.weight if on_cpu else kv_b_weight
        assert isinstance(whole, Matrix)
        by_head = HeadWeights.of(whole, heads, nope_dim, dtype)
        kv_scale = stored.kv_scales[0] if stored.kv_scales else 1.0
        return LatentAttention(
            qkv_a_proj,
            (parts.own(q_norm), parts.own(stored.vectors["kv_a_layernorm"])),
            parts.linear(q_b_proj.map(parts.own_heads), None, parts.input_scale(stored, q_name)),
            LatentLayer(index, latent_ops(parts.ops, parts.device), kv_b_proj, by_head, kv_scale),
            parts.output(stored, "o_proj"),
        )


def _interleave(rows: Tensor, head_dim: int, rotary_dim: int) -> Tensor:
    """Reorder each head's last rows from two halves to the neighbours that the kernels rotate."""
    order = torch.arange(head_dim, device=rows.device)
    order[head_dim - rotary_dim :] = order[head_dim - rotary_dim :].view(2, -1).T.flatten()
    return torch.unflatten(rows, 0, (-1, head_dim))[:, order].flatten(0, 1)


def latent_ops(ops: Ops, device: torch.device) -> LatentOps:
    if not ops.fused:
        return LatentOps(ops.deterministic)
    from moray.kernels.mla.fused import FusedLatentOps
    from moray.kernels.mla.heads import HopperLatentOps

    return HopperLatentOps(ops.deterministic) if is_hopper(device) else FusedLatentOps(ops.deterministic)


@dataclass(frozen=True)
class LatentAttention:
    """Where the queries have no latent, `q_a_proj` and its norm have a size of zero, and `q_b_proj` is `q_proj`."""

    qkv_a_proj: Linear  # q_a_proj and kv_a_proj_with_mqa as one
    norms: tuple[Tensor, Tensor]  # q_a_layernorm and kv_a_layernorm
    q_b_proj: Linear
    core: LatentLayer
    o_proj: Linear
    takes_plain = False

    @property
    def takes(self) -> InputFormat:
        """Two projections that share an input may differ in their formats, so then each quantises it."""
        return self.qkv_a_proj.takes if len(self.norms[0]) else PLAIN

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor:
        rows, rotations, slot_mapping, attention = x.rows, step.rotations, step.slot_mapping, step.attention
        slab, ops, _, weights, kv_scale = self.core
        compressed, heads = self.qkv_a_proj(rows), len(weights.codes)

        def queries(latents: Tensor | tuple[PagedLatents, Tensor]) -> Tensor:
            """The same kernel that prepares them also stores the rows' latents."""
            if len(self.norms[0]):
                source = ops.normalise(compressed, self.norms, rotations, self.q_b_proj.takes, latents)
            else:
                ops.normalise(compressed, self.norms, rotations, PLAIN, latents)
                source = rows
            return self.q_b_proj(source).view(len(rows), heads, -1)

        if isinstance(attention, LatentStep):
            cache = attention.latents(self.core), slot_mapping[0]
            return self.o_proj(attention.attend(self.core, queries(cache), rotations, self.o_proj.takes))
        # Other back ends know the absorbed form alone, as GQA with one key head that follows the query heads.
        qk = compressed.new_empty(len(compressed), heads + 1, compressed.shape[1] - len(self.norms[0]))
        ops.absorb(queries(qk[:, -1]), weights, rotations, qk[:, :-1], None)
        attended = attention(slab, qk, slot_mapping, Heads(k_scale=kv_scale, v_scale=kv_scale))
        out = qk.new_empty(len(qk), heads * weights.value_dim)
        ops.project(attended, weights, out, None)
        return self.o_proj(out)
