"""MiniMax-M2: GQA with one QK norm over all heads, of which half of each rotates; and sigmoid routing."""

from functools import partial
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from moray.errors import MorayError
from moray.models.families.base import Family, read_expert
from moray.models.families.mixtral import PROJECTIONS
from moray.models.spec import PARTIAL_ROTARY_FACTOR, HubConfig, ModelSpec
from moray.moe.routing import RoutingSpec


class MinimaxConfig(HubConfig):
    intermediate_size: PositiveInt
    num_local_experts: PositiveInt
    head_dim: PositiveInt = 128
    rotary_dim: PositiveInt | None = None
    partial_rotary_factor: PositiveFloat | None = Field(None, validation_alias=PARTIAL_ROTARY_FACTOR)
    attention_bias: Literal[False] = False
    attn_type_list: list[Literal[1]] | None = None  # 0 is the linear attention of earlier models
    num_mtp_modules: NonNegativeInt = 0


def spec(values: dict[str, Any]) -> ModelSpec:
    config = MinimaxConfig.model_validate(values)
    share = config.partial_rotary_factor or (config.rotary_dim or config.head_dim) / config.head_dim
    if config.rotary_dim not in (None, int(share * config.head_dim)):
        raise MorayError(f"config.json: rotary_dim {config.rotary_dim} and partial_rotary_factor {share} disagree")
    routing = RoutingSpec(
        experts=config.num_local_experts, top_k=config.num_experts_per_tok, rule="grouped", renormalise=True
    )
    return config.spec(
        mixers=config.gqa(qk_norm="across_heads", partial_rotary_factor=share),
        routing=routing,
        experts=config.experts(config.intermediate_size),
        mtp_layers=config.num_mtp_modules,
    )


def prediction_layers(spec: ModelSpec, _: set[str]) -> tuple[str, ...]:
    return tuple(f"model.layers.{spec.num_layers + index}." for index in range(spec.mtp_layers))


FAMILY = Family(
    architectures=("MiniMaxM2ForCausalLM",),
    config=MinimaxConfig,
    spec=spec,
    expert=partial(read_expert, names=PROJECTIONS),
    projections=PROJECTIONS,
    block="block_sparse_moe",
    router_bias="e_score_correction_bias",
    float32_router=True,
    stale_eos=True,
    # The last two are of the dense layers and the shared expert that it lacks.
    harmless_keys="use_mtp mtp_transformer_layers mlp_intermediate_size shared_moe_mode",
    implied_keys={
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "shared_intermediate_size": (0,),
        **{f"layernorm_{block}_beta": (1,) for block in ("full_attention", "linear_attention", "mlp")},
    },
    harmless_tensors=prediction_layers,
)
