"""A checkpoint's tensors by their role. Nothing is copied here, so walking all of them is a cheap check."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moray.errors import MorayError
from moray.models.checkpoint import Source
from moray.models.family import Family, read_matrix, stored_format
from moray.models.spec import ModelSpec
from moray.moe.experts.base import ExpertWeights
from moray.quant.tensor import QuantTensor


class Projection(NamedTuple):
    weight: QuantTensor
    bias: Tensor | None


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    qkv: list[Projection]
    output: Projection
    head_norms: list[Tensor]  # query and key, or empty
    sinks: Tensor | None
    moe_norm: Tensor


class EndWeights(NamedTuple):
    embedding: Tensor
    norm: Tensor
    head: Tensor | None  # None when it is the embedding


@dataclass(frozen=True)
class Weights:
    source: Source
    spec: ModelSpec
    family: Family

    def ends(self) -> EndWeights:
        read, shape = self.source.read, (self.spec.vocab, self.spec.hidden)
        head = None if self.spec.tied_embeddings else read("lm_head.weight", shape)
        return EndWeights(read("model.embed_tokens.weight", shape), read("model.norm.weight", shape[1:]), head)

    def layer(self, index: int) -> LayerWeights:
        spec, read, prefix = self.spec, self.source.read, f"model.layers.{index}"
        heads, dim = spec.attention.heads, spec.attention.head_dim
        queries, keys = heads * dim, spec.attention.kv_heads * dim

        def projection(part: str, rows: int, cols: int) -> Projection:
            name = f"{prefix}.self_attn.{part}_proj"
            weight = read_matrix(self.source, name, (rows, cols), stored_format(self.source, name))
            return Projection(weight, read(f"{name}.bias", (rows,)) if spec.attention_bias else None)

        return LayerWeights(
            read(f"{prefix}.input_layernorm.weight", (spec.hidden,)),
            [projection(part, rows, spec.hidden) for part, rows in (("q", queries), ("k", keys), ("v", keys))],
            projection("o", spec.hidden, queries),
            [read(f"{prefix}.self_attn.{part}_norm.weight", (dim,)) for part in "qk" if spec.head_norms],
            read(f"{prefix}.self_attn.sinks", (heads,)) if spec.sinks else None,
            read(f"{prefix}.post_attention_layernorm.weight", (spec.hidden,)),
        )

    def router(self, layer: int) -> tuple[Tensor, Tensor | None]:
        name, experts = f"model.layers.{layer}.{self.family.router}", self.spec.routing.experts
        bias = self.source.read(f"{name}.bias", (experts,)) if self.spec.experts.bias else None
        return self.source.read(f"{name}.weight", (experts, self.spec.hidden)), bias

    def expert(self, layer: int, index: int) -> ExpertWeights:
        weights, declared = (
            self.family.expert(self.source, self.spec, f"model.layers.{layer}", index),
            self.spec.experts,
        )
        if weights.gate.format is not declared.weights:
            raise MorayError(f"config.json declares {declared.weights} experts, but they are {weights.gate.format}")
        return weights

    def check(self) -> None:
        """Raise for the first tensor that is missing, or of the wrong shape or type."""
        self.ends()
        for layer in range(self.spec.layers):
            self.layer(layer)
            self.router(layer)
            for index in range(self.spec.routing.experts):
                self.expert(layer, index)
