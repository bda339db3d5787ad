"""Qwen3-MoE: a norm on each query and key head."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from moray.models.families.base import Family, read_expert
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.routing import RoutingSpec


class Qwen3Config(HubConfig):
    moe_intermediate_size: PositiveInt
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    norm_topk_prob: bool = False
    # Dense layers and windows, which no published checkpoint uses, are refused.
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(None, max_length=0)
    use_sliding_window: Literal[False] = False


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Qwen3Config.model_validate(values)
    routing = RoutingSpec(config.num_experts, config.num_experts_per_tok, "softmax_topk", config.norm_topk_prob)
    return config.spec(config.attention(), routing, config.experts(config.moe_intermediate_size), head_norms="learned")


FAMILY = Family(("Qwen3MoeForCausalLM",), spec, read_expert)
