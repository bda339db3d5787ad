"""Qwen3-MoE: a norm on each query and key head, and experts stored one by one or stacked."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from moray.models.checkpoint import Source
from moray.models.family import Family, read_matrix, read_stacked_expert
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.experts.base import ExpertWeights
from moray.moe.routing import RoutingSpec


class Config(HubConfig):
    moe_intermediate_size: PositiveInt
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    norm_topk_prob: bool = False
    # Dense layers and windows, which no published checkpoint uses, are refused.
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(None, max_length=0)
    use_sliding_window: Literal[False] = False


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Config.model_validate(values)
    routing = RoutingSpec(config.num_experts, config.num_experts_per_tok, "softmax_topk", config.norm_topk_prob)
    return config.spec(config.attention(), routing, config.experts(config.moe_intermediate_size), head_norms=True)


def expert(source: Source, spec: ModelSpec, layer: str, index: int) -> ExpertWeights:
    block = f"{layer}.mlp.experts"
    if source.has(f"{block}.gate_up_proj"):
        return read_stacked_expert(source, spec, (f"{block}.gate_up_proj", f"{block}.down_proj"), index)
    hidden, inner = spec.hidden, spec.experts.inner
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    gate, up, down = (
        read_matrix(source, f"{block}.{index}.{part}_proj", shape, spec.experts.weights)
        for part, shape in shapes.items()
    )
    return ExpertWeights(gate, up, down)


FAMILY = Family("Qwen3MoeForCausalLM", spec, "mlp.gate", expert)
