"""Llama 4's text model: attention in blocks, every fourth layer global and unrotated, and a shared expert."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from moray.errors import MorayError
from moray.messages.requests import PAGE_SIZE
from moray.models.families.base import Family, read_expert, read_stacked
from moray.models.loader.checkpoint import Source
from moray.models.spec import HubConfig, ModelSpec, QueryGrowth
from moray.moe.experts.base import ExpertWeights
from moray.moe.routing import RoutingSpec


class Llama4Config(HubConfig):
    intermediate_size: PositiveInt
    intermediate_size_mlp: PositiveInt
    num_local_experts: PositiveInt
    interleave_moe_layer_step: PositiveInt = 1
    moe_layers: list[int] | None = None
    attention_chunk_size: int | None = Field(8192, gt=0, multiple_of=PAGE_SIZE)
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that rotates
    no_rope_layer_interval: PositiveInt = 4
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1


def spec(values: dict[str, Any]) -> ModelSpec:
    text = values.get("text_config")
    config = Llama4Config.model_validate(values | text if isinstance(text, dict) else values)
    layers, step = range(config.num_hidden_layers), config.interleave_moe_layer_step
    rotates = config.no_rope_layers or [(layer + 1) % config.no_rope_layer_interval != 0 for layer in layers]
    if len(rotates) < len(layers):
        raise MorayError(f"config.json: no_rope_layers has {len(rotates)} entries for {len(layers)} layers")
    attention = config.attention([config.attention_chunk_size if rotates[layer] else None for layer in layers])
    return config.spec(
        replace(attention, blocks=True),
        RoutingSpec(config.num_local_experts, config.num_experts_per_tok, "sigmoid"),
        config.experts(config.intermediate_size, weight_on_input=True),
        paired_rope=True,
        head_norms="unit" if config.use_qk_norm else None,
        unrotated_layers=frozenset(layer for layer in layers if not rotates[layer]),
        query_growth=QueryGrowth(config.floor_scale, config.attn_scale) if config.attn_temperature_tuning else None,
        dense_layers=frozenset(layers)
        - set(layers[step - 1 :: step] if config.moe_layers is None else config.moe_layers),
        dense_inner=config.intermediate_size_mlp,
        shared_inner=config.intermediate_size,
    )


def expert(source: Source, spec: ModelSpec, block: str, index: int) -> ExpertWeights:
    names = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    if source.has(names[0]):
        return read_stacked(source, spec, names, index, transposed=True)
    return read_expert(source, spec, block, index)


ARCHITECTURES = ("Llama4ForConditionalGeneration", "Llama4ForCausalLM")
FAMILY = Family(ARCHITECTURES, spec, expert, "feed_forward", "router", shared_expert="shared_expert")
