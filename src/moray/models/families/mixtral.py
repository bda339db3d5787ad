"""Mixtral: the plainest of the families."""

from functools import partial
from typing import Any

from pydantic import PositiveInt

from moray.models.families.base import Family, read_expert
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.routing import RoutingSpec

PROJECTIONS = ("w1", "w3", "w2")  # gate, up and down


class MixtralConfig(HubConfig):
    intermediate_size: PositiveInt
    num_local_experts: PositiveInt
    sliding_window: PositiveInt | None = None


def spec(values: dict[str, Any]) -> ModelSpec:
    config = MixtralConfig.model_validate(values)
    return config.spec(
        mixers=config.gqa(window=config.sliding_window),
        routing=RoutingSpec(experts=config.num_local_experts, top_k=config.num_experts_per_tok, rule="topk_softmax"),
        experts=config.experts(config.intermediate_size),
    )


FAMILY = Family(
    architectures=("MixtralForCausalLM",),
    config=MixtralConfig,
    spec=spec,
    expert=partial(read_expert, names=PROJECTIONS),
    projections=PROJECTIONS,
    block="block_sparse_moe",
)
