"""From a checkpoint's tensors to one rank's decoder, a layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moray.eplb.placement import Placement
from moray.kernels.ops import Ops
from moray.models.decoder import Decoder, Layer
from moray.models.layers.attention import GroupedAttention, LatentAttention
from moray.models.layers.linear import Linear, Mlp
from moray.models.loader.weights import LayerWeights, Weights
from moray.models.spec import MlaDims
from moray.moe.experts.base import Experts, ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router
from moray.quant.matrix import Matrix


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds, and the form in which it holds it."""

    placement: Placement
    rank: int
    device: torch.device
    experts: ExpertSpec
    make_experts: Callable[[ExpertSpec, int, torch.device], Experts]
    tp_size: int = 1
    deterministic: bool = False


def load_decoder(weights: Weights, shard: Shard, progress: Callable[[float], None]) -> Decoder:
    build = Builder(weights, shard, Ops.on(shard.device, deterministic=shard.deterministic))
    layers = []
    for index in range(weights.spec.num_layers):
        layers.append(build.layer(index))
        progress(len(layers) / (weights.spec.num_layers + 1))
    decoder = build.decoder(layers)
    progress(1.0)
    return decoder


def _deinterleave(rows: Tensor, head_dim: int, rotary_dim: int) -> Tensor:
    """Reorder each head's last rows from interleaved RoPE to the two halves that the kernels rotate."""
    order = torch.arange(head_dim, device=rows.device)
    order[head_dim - rotary_dim :] = order[head_dim - rotary_dim :].view(-1, 2).T.flatten()
    return torch.unflatten(rows, 0, (-1, head_dim))[:, order].flatten(0, 1)


class Builder:
    def __init__(self, weights: Weights, shard: Shard, ops: Ops) -> None:
        self.weights, self.spec, self.shard, self.ops = weights, weights.spec, shard, ops
        self.tp_size = shard.tp_size
        self.tp_rank = shard.rank % shard.tp_size

    def decoder(self, layers: list[Layer]) -> Decoder:
        spec, ends = self.spec, self.weights.ends(self.shard.device)
        embedding, norm = self.own(ends.embedding), self.own(ends.norm)
        tied = Linear(self.ops.project, Matrix.plain(embedding))
        head = tied if ends.head is None else self.linear(Matrix.of(ends.head))
        self.weights.source.release()
        frequencies = spec.rope.frequencies(spec.latent.qk_rope_head_dim if spec.latent else spec.attention.head_dim)
        return Decoder(spec, self.ops, embedding, frequencies.to(self.shard.device), layers, norm, head)

    def own(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A compact copy, so that nothing keeps a file mapped or another rank's part alive."""
        dtype = dtype or self.shard.experts.dtype
        return tensor.to(self.shard.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def layer(self, index: int) -> Layer:
        stored, latent = self.weights.layer(index), self.spec.latent
        dense = index in self.spec.dense_layers
        layer = Layer(
            self.own(stored.vectors["input_layernorm"]),
            self._latent(index, stored, latent) if latent else self._grouped(index, stored),
            self.own(stored.vectors["post_attention_layernorm"]),
            None if dense else self._moe(self.spec.moe_layers.index(index)),
            self._mlp(stored, split=dense) if "down_proj" in stored.projections else None,
        )
        self.weights.source.release()
        return layer

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """Quantised weights keep their codes, except on a CPU, which has no kernel for them."""
        if weight.quantised and self.shard.device.type != "cpu":
            weight = weight.map(lambda part: self.own(part, part.dtype))
        else:
            weight = Matrix.plain(self.own(weight.widen(self.shard.experts.dtype)))
        return Linear(self.ops.project, weight, None if bias is None else self.own(bias))

    def _matrix(self, stored: LayerWeights, name: str) -> Matrix:
        return Matrix.of(stored.projections[name].weight.to(self.shard.device))

    def _join(self, *parts: Matrix) -> Matrix:
        return Matrix.join(parts, self.shard.experts.dtype)

    def _own_heads(self, tensor: Tensor, num_heads: int | None = None) -> Tensor:
        """This TP rank's heads. If `num_heads` is below the TP size, neighbouring ranks take the same one."""
        parts = min(self.tp_size, num_heads or self.tp_size)
        return tensor.tensor_split(parts)[self.tp_rank * parts // self.tp_size]

    def _span(self, size: int) -> slice:
        """This TP rank's part of a dimension. Cuts fall on even columns, since 4-bit codes come in pairs."""

        def start_of(tp_rank: int) -> int:
            return size * tp_rank // self.tp_size // 2 * 2

        is_last = self.tp_rank == self.tp_size - 1
        return slice(start_of(self.tp_rank), size if is_last else start_of(self.tp_rank + 1))

    def _o_proj(self, stored: LayerWeights) -> Linear:
        """The TP ranks' results are summed, so only the first adds the bias."""
        weight = self._matrix(stored, "o_proj")
        bias = stored.projections["o_proj"].bias if self.tp_rank == 0 else None
        return self.linear(weight.columns(self._span(weight.cols)), bias)

    def _grouped(self, index: int, stored: LayerWeights) -> GroupedAttention:
        spec, vectors = self.spec, stored.vectors
        dim = spec.attention.head_dim
        use_rope = index not in spec.nope_layers

        def arrange(name: str, rows: Tensor) -> Tensor:
            rows = _deinterleave(rows, dim, dim) if spec.rope_interleave and name != "v_proj" else rows
            return self._own_heads(rows, None if name == "q_proj" else spec.attention.kv_heads)

        names = "q_proj", "k_proj", "v_proj"
        weight = self._join(*(self._matrix(stored, name).map(partial(arrange, name)) for name in names))
        biases = [arrange(name, bias) for name in names if (bias := stored.projections[name].bias) is not None]
        norms = None
        if spec.qk_norm == "learned":
            norms = self.own(torch.stack([vectors["q_norm"], vectors["k_norm"]]))
        elif spec.qk_norm == "unit" and use_rope:
            norms = self.own(torch.ones(2, dim))
        sinks = self.own(self._own_heads(vectors["sinks"]), torch.float32) if spec.sinks else None
        qkv = self.linear(weight, torch.cat(biases) if biases else None)
        return GroupedAttention(self.ops, index, qkv, self._o_proj(stored), norms, spec.eps, sinks, use_rope)

    def _latent(self, index: int, stored: LayerWeights, sizes: MlaDims) -> LatentAttention:
        nope_dim, rope_dim = sizes.qk_nope_head_dim, sizes.qk_rope_head_dim
        q_b_proj = self._matrix(stored, "q_b_proj")
        kv_a_proj = self._matrix(stored, "kv_a_proj_with_mqa")
        if self.spec.rope_interleave:
            q_b_proj = q_b_proj.map(lambda rows: _deinterleave(rows, nope_dim + rope_dim, rope_dim))
            kv_a_proj = kv_a_proj.map(lambda rows: _deinterleave(rows, len(rows), rope_dim))
        kv_b_proj = self._matrix(stored, "kv_b_proj").widen(self.shard.experts.dtype)  # it is used transposed, by head
        kv_b_proj = self._own_heads(torch.unflatten(kv_b_proj, 0, (self.spec.attention.heads, -1)))
        return LatentAttention(
            self.ops,
            index,
            sizes,
            qkv_a_proj=self.linear(self._join(self._matrix(stored, "q_a_proj"), kv_a_proj)),
            q_a_layernorm=self.own(stored.vectors["q_a_layernorm"]),
            kv_a_layernorm=self.own(stored.vectors["kv_a_layernorm"]),
            q_b_proj=self.linear(q_b_proj.map(self._own_heads)),
            k_b_proj=self.own(kv_b_proj[:, :nope_dim]),
            v_b_proj=self.own(kv_b_proj[:, nope_dim:].mT),
            o_proj=self._o_proj(stored),
        )

    def _mlp(self, stored: LayerWeights, *, split: bool) -> Mlp:
        """A dense layer's MLP is `split` over the TP group. A shared expert is whole on every rank."""
        gate, up, down = (self._matrix(stored, name) for name in ("gate_proj", "up_proj", "down_proj"))
        span = self._span(down.cols) if split else slice(None)
        gate_up = self._join(*(part.map(lambda rows: rows[span]) for part in (gate, up)))
        return Mlp(self.linear(gate_up), self.linear(down.columns(span)))

    def _moe(self, layer: int) -> MoeLayer:
        shard, table = self.shard, self.shard.placement[layer]
        experts = shard.make_experts(shard.experts, table.shape[1], shard.device)
        for slot, expert in enumerate(table[shard.rank].tolist()):
            if expert >= 0:
                experts.load(slot, self.weights.expert(layer, expert))
        weight, bias = self.weights.router(layer)
        if bias is not None:
            bias = self.own(bias, torch.float32)
        scale = self.weights.input_scale(layer)
        if scale is not None:
            scale = self.own(scale, torch.float32)
        router = Router(
            self.spec.routing, self.own(weight), bias, table, deterministic=shard.deterministic, fused=self.ops.fused
        )
        return MoeLayer(router, experts, scale)
