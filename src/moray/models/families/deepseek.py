"""DeepSeek-V3 and R1: latent attention, grouped routing, a shared expert, and some dense layers first."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moray.attention.cache import AttentionSpec
from moray.models.families.base import Family, read_expert
from moray.models.spec import HubConfig, Latent, ModelSpec
from moray.moe.routing import RoutingSpec


class DeepseekConfig(HubConfig):
    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    attention_bias: Literal[False] = False
    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt
    n_group: PositiveInt
    topk_group: PositiveInt
    norm_topk_prob: bool
    routed_scaling_factor: PositiveFloat
    scoring_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1


def spec(values: dict[str, Any]) -> ModelSpec:
    config = DeepseekConfig.model_validate(values)
    rope, rank, layers = config.rope_parameters, config.kv_lora_rank, config.num_hidden_layers
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * rope.magnitude(rope.mscale_all_dim) ** 2
    grouping = config.norm_topk_prob, config.n_group, config.topk_group, config.routed_scaling_factor
    return config.spec(
        AttentionSpec(
            config.num_attention_heads, 1, rank + config.qk_rope_head_dim, scale, (None,) * layers, latent=rank
        ),
        RoutingSpec(config.n_routed_experts, config.num_experts_per_tok, "grouped", *grouping),
        config.experts(config.moe_intermediate_size),
        latent=Latent(config.q_lora_rank, rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim),
        paired_rope=config.rope_interleave,
        dense_layers=frozenset(range(min(config.first_k_dense_replace, layers))),
        dense_inner=config.intermediate_size,
        shared_inner=config.n_shared_experts * config.moe_intermediate_size,
    )


FAMILY = Family(("DeepseekV3ForCausalLM",), spec, read_expert, router_bias="gate.e_score_correction_bias")
