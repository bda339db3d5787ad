"""From a checkpoint's tensors to one rank's decoder, a layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray.eplb.placement import Placement
from moray.kernels.gates.ops import Gates
from moray.kernels.ops import Ops
from moray.kernels.streams.twins import StreamWeights
from moray.models.decoder import Decoder, Layer, SharedGate, StreamDecoder
from moray.models.layers.linear import Linear, Mlp
from moray.models.layers.streams import StoredGates, own_gates, stream_ops
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.loader.weights import Weights
from moray.moe.experts.base import Experts, ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, bfloat16_terms
from moray.quant.matrix import Matrix

VOCABULARY_STEP = 128  # so that a TP rank's part of the LM head has whole blocks and aligned logits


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


class Builder:
    def __init__(self, weights: Weights, shard: Shard, ops: Ops) -> None:
        self.weights, self.spec, self.shard, self.ops = weights, weights.spec, shard, ops
        self.tp_size = shard.tp_size
        self.tp_rank = shard.rank % shard.tp_size
        self.parts = Parts(ops, shard.device, shard.experts, self.tp_size, self.tp_rank)
        self.streams = None
        if streams := self.spec.streams:
            self.streams = stream_ops(streams, shard.device, fused=ops.fused, deterministic=ops.deterministic)

    def decoder(self, layers: list[Layer]) -> Decoder:
        spec, ends = self.spec, self.weights.ends(self.shard.device)
        embedding, norm = self.parts.own(self.own_vocabulary(ends.embedding)), self.gain(ends.norm)
        if ends.head is None:
            head = Linear.of(self.ops.project, Matrix.plain(embedding), None, embedding.dtype)
        else:
            head = self.parts.linear(Matrix.of(ends.head).map(self.own_vocabulary))
        gates = self.gates(self.weights.gates(None))
        self.weights.source.release()
        frequencies = torch.cat([rope.frequencies(spec.rotary_dim) for rope in spec.ropes or [spec.rope]])
        if spec.partial_rotary_factor < 1:
            frequencies = torch.cat([frequencies, torch.zeros((spec.attention.head_dim - spec.rotary_dim) // 2)])
        frequencies = frequencies.to(self.shard.device)
        if self.streams and gates:
            return StreamDecoder(spec, self.ops, embedding, frequencies, layers, norm, head, self.streams, gates)
        return Decoder(spec, self.ops, embedding, frequencies, layers, norm, head)

    def layer(self, index: int) -> Layer:
        spec, parts, stored = self.spec, self.parts, self.weights.layer(index)
        shared_gate = None
        if "shared_expert_gate" in stored.projections:
            weight = parts.matrix(stored, "shared_expert_gate").widen(torch.float32)[0]
            shared_gate = SharedGate(parts.own(weight), Gates.of(self.ops).by_row)
        layer = Layer(
            self.gain(stored.vectors["input_layernorm"]),
            spec.mixers[index].build(stored, parts, spec.cache_index(index)),
            self.gain(stored.vectors["post_attention_layernorm"]),
            None if index in spec.dense_layers else self._moe(spec.moe_layers.index(index)),
            self.mlp(stored) if "down_proj" in stored.projections else None,
            shared_gate,
            self.gates(self.weights.gates(index, "attn")),
            self.gates(self.weights.gates(index, "ffn")),
        )
        self.weights.source.release()
        return layer

    def gates(self, stored: StoredGates | None) -> StreamWeights | None:
        return own_gates(stored, self.streams, self.shard.device) if stored and self.streams else None

    def gain(self, stored: Tensor) -> Tensor:
        """In 16 bits, 1 + weight would lose most of a small weight."""
        return self.parts.own(stored, torch.float32 if self.spec.zero_centred_norms else None)

    def own_vocabulary(self, rows: Tensor) -> Tensor:
        """This TP rank's tokens. All ranks have equally many: past the end, the last token repeats."""
        if self.tp_size == 1:
            return rows
        size = -(-len(rows) // (self.tp_size * VOCABULARY_STEP)) * VOCABULARY_STEP
        return rows[(torch.arange(size, device=rows.device) + self.tp_rank * size).clamp(max=len(rows) - 1)]

    def mlp(self, stored: LayerWeights) -> Mlp:
        """A dense layer's MLP or a shared expert. The TP group splits its inner size."""
        parts = self.parts
        gate, up = (parts.matrix(stored, name) for name in ("gate_proj", "up_proj"))
        span = parts.span(gate.rows)
        gate_up = parts.join(*(part.map(lambda rows: rows[span]) for part in (gate, up)))
        gate_up_proj = parts.linear(gate_up, None, parts.input_scale(stored, "gate_proj", "up_proj"))
        return Mlp(gate_up_proj, parts.output(stored, "down_proj"), self.spec.mlp_clamp)

    def _moe(self, layer: int) -> MoeLayer:
        shard, table = self.shard, self.shard.placement[layer]
        experts = shard.make_experts(shard.experts.in_layer(layer), table.shape[1], shard.device)
        for slot, expert in enumerate(table[shard.rank].tolist()):
            if expert >= 0:
                experts.load({slot: self.weights.expert(layer, expert)})
        weight, bias = self.weights.router(layer)
        if bias is not None:
            bias = self.parts.own(bias, torch.float32)
        scale = self.weights.input_scale(layer)
        if scale is not None:
            scale = self.parts.own(scale, torch.float32)
        if self.weights.family.float32_router and shard.experts.dtype == torch.bfloat16 and not weight.is_meta:
            weight = bfloat16_terms(weight)
        by_id = self.weights.expert_table(layer)
        router = Router(
            self.spec.routing,
            self.parts.own(weight),
            bias,
            table,
            deterministic=shard.deterministic,
            fused=self.ops.fused,
            table=None if by_id is None else self.parts.own(by_id, torch.int32),
        )
        return MoeLayer(router, experts, scale)
