"""DeepSeek-V2, V2.5 and Coder-V2: V3's layers with softmax routing. Lite has no query latent, and no groups."""

from typing import Any, Literal

from pydantic import PositiveInt

from moray.errors import MorayError
from moray.models.families.base import Family, read_expert
from moray.models.families.deepseek import DeepseekMoeConfig, MlaConfig
from moray.models.spec import ModelSpec
from moray.moe.routing import RoutingSpec


class DeepseekV2Config(MlaConfig, DeepseekMoeConfig):
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[False] | None = False  # no checkpoint sets it, and transformers and vLLM would disagree


def spec(values: dict[str, Any]) -> ModelSpec:
    config = DeepseekV2Config.model_validate(values)
    groups, top_groups = 1, 1
    if config.topk_method == "group_limited_greedy":
        if config.n_group is None or config.topk_group is None:
            raise MorayError("config.json: group_limited_greedy needs n_group and topk_group")
        groups, top_groups = config.n_group, config.topk_group
    routing = RoutingSpec(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        rule="softmax_topk",
        groups=groups,
        top_groups=top_groups,
        scale=config.routed_scaling_factor,
    )
    return config.spec(mixers=config.mla(), routing=routing, **config.moe())


FAMILY = Family(
    architectures=("DeepseekV2ForCausalLM",),
    config=DeepseekV2Config,
    spec=spec,
    expert=read_expert,
    float32_router=True,
    harmless_keys="qk_head_dim",
)
