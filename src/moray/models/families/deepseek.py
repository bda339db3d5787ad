"""DeepSeek-V3 and R1: MLA, group-limited top-k routing, a shared expert, and some dense layers first.

Other families borrow its MoE block or its attention, and then subclass the config of that part.
"""

import re
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moray.models.families.base import Family, read_expert
from moray.models.mixers.mla import MlaSpec
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.routing import RoutingSpec


class DeepseekMoeConfig(HubConfig):
    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt
    routed_scaling_factor: PositiveFloat
    moe_layer_freq: Literal[1] = 1

    def moe(self) -> dict[str, Any]:
        """Arguments for `spec`."""
        return {
            "experts": self.experts(self.moe_intermediate_size),
            "dense_layers": frozenset(range(min(self.first_k_dense_replace, self.num_hidden_layers))),
            "dense_intermediate_size": self.intermediate_size,
            "shared_intermediate_size": self.n_shared_experts * self.moe_intermediate_size,
        }


class SigmoidMoeConfig(DeepseekMoeConfig):
    n_group: PositiveInt
    topk_group: PositiveInt
    norm_topk_prob: bool
    scoring_func: Literal["sigmoid"] = "sigmoid"

    def routing(self) -> RoutingSpec:
        return RoutingSpec(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            rule="grouped",
            renormalise=self.norm_topk_prob,
            groups=self.n_group,
            top_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )


class MlaConfig(HubConfig):
    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    attention_bias: Literal[False] = False

    def mla(self) -> MlaSpec:
        rope = self.rope_parameters
        qk_head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        return MlaSpec(
            heads=self.num_attention_heads,
            q_lora_rank=self.q_lora_rank or 0,
            kv_lora_rank=self.kv_lora_rank,
            qk_nope_head_dim=self.qk_nope_head_dim,
            qk_rope_head_dim=self.qk_rope_head_dim,
            v_head_dim=self.v_head_dim,
            scale=qk_head_dim**-0.5 * rope.magnitude(rope.mscale_all_dim) ** 2,
            rope_interleave=self.rope_interleave,
        )


class DeepseekConfig(MlaConfig, SigmoidMoeConfig):
    pass


def spec(values: dict[str, Any]) -> ModelSpec:
    config = DeepseekConfig.model_validate(values)
    return config.spec(mixers=config.mla(), routing=config.routing(), **config.moe())


def prediction_layers(_: ModelSpec, unread: set[str]) -> tuple[str, ...]:
    """Multi-token prediction's layers follow the model's own, from which some tensors tell them apart."""
    marked = re.compile(r"(model\.layers\.\d+\.)(eh_proj|enorm|hnorm|shared_head|embed_tokens)\.")
    return tuple({match[1] for name in unread if (match := marked.match(name))})


FAMILY = Family(
    architectures=("DeepseekV3ForCausalLM",),
    config=DeepseekConfig,
    spec=spec,
    expert=read_expert,
    router_bias="gate.e_score_correction_bias",
    harmless_keys="num_nextn_predict_layers num_mtp_layers qk_head_dim",
    implied_keys={"topk_method": ("noaux_tc",)},
    harmless_tensors=prediction_layers,
)
