"""Granite MoE: a plain decoder with four fixed multipliers."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from moray.models.families.base import Family, read_stacked
from moray.models.loader.checkpoint import Source
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.experts.base import ExpertWeights
from moray.moe.routing import RoutingSpec


class GraniteConfig(HubConfig):
    intermediate_size: PositiveInt
    num_local_experts: PositiveInt
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    quantization_config: None = None


def spec(values: dict[str, Any]) -> ModelSpec:
    config = GraniteConfig.model_validate(values)
    return config.spec(
        mixers=config.gqa(scale=config.attention_multiplier),
        routing=RoutingSpec(experts=config.num_local_experts, top_k=config.num_experts_per_tok, rule="topk_softmax"),
        experts=config.experts(config.intermediate_size),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )


def expert(source: Source, spec: ModelSpec, block: str, index: int) -> ExpertWeights:
    return read_stacked(source, spec, (f"{block}.input_linear.weight", f"{block}.output_linear.weight"), index)


FAMILY = Family(
    architectures=("GraniteMoeForCausalLM",),
    config=GraniteConfig,
    spec=spec,
    expert=expert,
    block="block_sparse_moe",
    router="router.layer",
    implied_keys={
        "activation_function": ("silu", "swiglu"),
        "shared_intermediate_size": (0,),
        "position_embedding_type": ("rope",),
    },
)
