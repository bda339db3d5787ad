"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's MoE block, after GQA in which half of each head rotates."""

from typing import Any

from pydantic import Field, PositiveFloat

from moray.models.families.base import Family, read_expert
from moray.models.families.deepseek import SigmoidMoeConfig, prediction_layers
from moray.models.spec import PARTIAL_ROTARY_FACTOR, ModelSpec


class Glm4Config(SigmoidMoeConfig):
    use_qk_norm: bool = False
    partial_rotary_factor: PositiveFloat = Field(0.5, validation_alias=PARTIAL_ROTARY_FACTOR)


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Glm4Config.model_validate(values)
    attention = config.gqa(
        o_proj_bias=False,
        qk_norm="learned" if config.use_qk_norm else None,
        partial_rotary_factor=config.partial_rotary_factor,
    )
    return config.spec(mixers=attention, routing=config.routing(), **config.moe())


FAMILY = Family(
    architectures=("Glm4MoeForCausalLM",),
    config=Glm4Config,
    spec=spec,
    expert=read_expert,
    router_bias="gate.e_score_correction_bias",
    float32_router=True,
    harmless_keys="num_nextn_predict_layers num_mtp_layers",
    implied_keys={"topk_method": ("noaux_tc",)},
    harmless_tensors=prediction_layers,
)
