"""From a checkpoint's tensors to one rank's decoder, a layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray.eplb.placement import Placement
from moray.kernels.ops import Ops
from moray.models.blocks import GroupedAttention, LatentAttention
from moray.models.decoder import Decoder, Layer
from moray.models.linear import Linear, Mlp
from moray.models.spec import Latent
from moray.models.weights import LayerWeights, Weights
from moray.moe.experts.base import Experts, ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds, and the form in which it holds it."""

    placement: Placement
    rank: int
    device: torch.device
    experts: ExpertSpec
    make_experts: Callable[[ExpertSpec, int, torch.device], Experts]
    replica_size: int = 1
    deterministic: bool = False


def load_decoder(weights: Weights, shard: Shard, progress: Callable[[float], None]) -> Decoder:
    spec, build, layers = weights.spec, _Builder(weights, shard), []
    for index in range(spec.depth):
        layers.append(build.layer(index))
        weights.source.release()
        progress(len(layers) / (spec.depth + 1))
    ends = weights.ends()
    embedding, norm = build.own(ends.embedding), build.own(ends.norm)
    head = embedding if ends.head is None else build.own(ends.head.to(shard.device).dequantise(embedding.dtype))
    weights.source.release()
    progress(1.0)
    frequencies = spec.rope.frequencies(spec.latent.rotary_dim if spec.latent else spec.attention.head_dim)
    return Decoder(spec, build.ops, embedding, frequencies.to(shard.device), layers, norm, Linear(head))


def _unpair(rows: Tensor, head_dim: int, rotary_dim: int) -> Tensor:
    """Reorder each head's last rows from neighbouring pairs to two halves, which is what the kernel rotates."""
    order = torch.arange(head_dim, device=rows.device)
    order[head_dim - rotary_dim :] = order[head_dim - rotary_dim :].view(-1, 2).T.flatten()
    return torch.unflatten(rows, 0, (-1, head_dim))[:, order].flatten(0, 1)


class _Builder:
    def __init__(self, weights: Weights, shard: Shard) -> None:
        self.weights, self.spec, self.shard = weights, weights.spec, shard
        self.ops = Ops.on(shard.device, deterministic=shard.deterministic)
        self.parts, self.part = shard.replica_size, shard.rank % shard.replica_size

    def own(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A compact copy, so that nothing keeps a file mapped or another rank's part alive."""
        dtype = dtype or self.shard.experts.dtype
        return tensor.to(self.shard.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def layer(self, index: int) -> Layer:
        stored, latent = self.weights.layer(index), self.spec.latent
        dense = index in self.spec.dense_layers
        return Layer(
            self.own(stored.vectors["input_layernorm"]),
            self._latent(index, stored, latent) if latent else self._grouped(index, stored),
            self.own(stored.vectors["post_attention_layernorm"]),
            None if dense else self._moe(self.spec.moe_layers.index(index)),
            self._mlp(stored, split=dense) if "down_proj" in stored.projections else None,
        )

    def _matrix(self, stored: LayerWeights, name: str) -> Tensor:
        return stored.projections[name].weight.to(self.shard.device).dequantise(self.shard.experts.dtype)

    def _mine(self, tensor: Tensor, dim: int = 0, at_most: int | None = None) -> Tensor:
        """This rank's part. Of a tensor with fewer heads than there are ranks, neighbours take the same."""
        parts = min(self.parts, at_most or self.parts)
        return tensor.tensor_split(parts, dim)[self.part * parts // self.parts]

    def _output(self, stored: LayerWeights) -> Linear:
        bias = stored.projections["o_proj"].bias
        weight = self.own(self._mine(self._matrix(stored, "o_proj"), 1))
        return Linear(weight, None if bias is None or self.part else self.own(bias))

    def _grouped(self, index: int, stored: LayerWeights) -> GroupedAttention:
        spec, vectors = self.spec, stored.vectors
        dim, rotates = spec.attention.head_dim, index not in spec.unrotated_layers

        def fuse(read: Callable[[str], Tensor | None]) -> Tensor | None:
            queries, keys, values = map(read, ("q_proj", "k_proj", "v_proj"))
            if queries is None or keys is None or values is None:
                return None
            if spec.paired_rope:
                queries, keys = _unpair(queries, dim, dim), _unpair(keys, dim, dim)
            shared = (self._mine(part, 0, spec.attention.kv_heads) for part in (keys, values))
            return self.own(torch.cat([self._mine(queries), *shared]))

        weight = fuse(lambda name: self._matrix(stored, name))
        assert weight is not None
        norms = None
        if spec.head_norms == "learned":
            norms = self.own(torch.stack([vectors["q_norm"], vectors["k_norm"]]))
        elif spec.head_norms == "unit" and rotates:
            norms = self.own(torch.ones(2, dim))
        sinks = self.own(self._mine(vectors["sinks"]), torch.float32) if spec.sinks else None
        qkv = Linear(weight, fuse(lambda name: stored.projections[name].bias))
        return GroupedAttention(self.ops, index, qkv, self._output(stored), norms, spec.eps, sinks, rotates)

    def _latent(self, index: int, stored: LayerWeights, sizes: Latent) -> LatentAttention:
        queries, shared = self._matrix(stored, "q_b_proj"), self._matrix(stored, "kv_a_proj_with_mqa")
        if self.spec.paired_rope:
            queries = _unpair(queries, sizes.plain_dim + sizes.rotary_dim, sizes.rotary_dim)
            shared = _unpair(shared, len(shared), sizes.rotary_dim)
        expand = self._mine(self._matrix(stored, "kv_b_proj").unflatten(0, (self.spec.attention.heads, -1)))
        return LatentAttention(
            self.ops,
            index,
            sizes,
            compress=Linear(torch.cat([self._matrix(stored, "q_a_proj"), shared])),
            query_norm=self.own(stored.vectors["q_a_layernorm"]),
            latent_norm=self.own(stored.vectors["kv_a_layernorm"]),
            queries=Linear(self.own(self._mine(queries))),
            to_latent=self.own(expand[:, : sizes.plain_dim]),
            from_latent=self.own(expand[:, sizes.plain_dim :].mT),
            output=self._output(stored),
        )

    def _mlp(self, stored: LayerWeights, *, split: bool) -> Mlp:
        gate, up, down = (self._matrix(stored, name) for name in ("gate_proj", "up_proj", "down_proj"))
        if split:
            gate, up, down = self._mine(gate), self._mine(up), self._mine(down, 1)
        return Mlp(Linear(torch.cat([gate, up])), Linear(self.own(down)))

    def _moe(self, layer: int) -> MoeLayer:
        shard, table = self.shard, self.shard.placement[layer]
        experts = shard.make_experts(shard.experts, table.shape[1], shard.device)
        for slot, expert in enumerate(table[shard.rank].tolist()):
            if expert >= 0:
                experts.load(slot, self.weights.expert(layer, expert))
        weight, bias = self.weights.router(layer)
        bias, scale = (
            None if part is None else self.own(part, torch.float32) for part in (bias, self.weights.input_scale(layer))
        )
        return MoeLayer(Router(self.spec.routing, self.own(weight), bias, table), experts, scale)
