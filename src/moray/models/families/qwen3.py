"""Qwen3-MoE: GQA with QK norm."""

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

    def routing(self) -> RoutingSpec:
        top_k = self.num_experts_per_tok
        return RoutingSpec(experts=self.num_experts, top_k=top_k, rule="softmax_topk", renormalise=self.norm_topk_prob)


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Qwen3Config.model_validate(values)
    return config.spec(
        mixers=config.gqa(qk_norm="learned"),
        routing=config.routing(),
        experts=config.experts(config.moe_intermediate_size),
    )


FAMILY = Family(
    architectures=("Qwen3MoeForCausalLM",),
    config=Qwen3Config,
    spec=spec,
    expert=read_expert,
    harmless_keys="intermediate_size sliding_window max_window_layers",  # of the dense layers and windows that it lacks
    implied_keys={"qkv_bias": (False,), "use_qk_norm": (True,), "shared_expert_intermediate_size": (0,)},
)
