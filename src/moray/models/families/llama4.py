"""Llama 4's text model: chunked attention, a global NoPE layer in every four, and a shared expert."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from moray.errors import MorayError
from moray.messages.requests import PAGE_SIZE
from moray.models.families.base import Family, read_expert, read_stacked
from moray.models.loader.checkpoint import Source
from moray.models.loader.formats import E4M3
from moray.models.loader.scales import read_scale
from moray.models.spec import HubConfig, ModelSpec, TemperatureTuning, text_model
from moray.moe.experts.base import ExpertWeights
from moray.moe.routing import RoutingSpec
from moray.quant.tensor import Format, QuantTensor


class Llama4Config(HubConfig):
    intermediate_size: PositiveInt
    intermediate_size_mlp: PositiveInt
    num_local_experts: PositiveInt
    interleave_moe_layer_step: PositiveInt = 1
    moe_layers: list[int] | None = None
    attention_chunk_size: int | None = Field(8192, gt=0, multiple_of=PAGE_SIZE)
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer with RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Llama4Config.model_validate(text_model(values))
    layers = range(config.num_hidden_layers)

    use_rope = config.no_rope_layers or [(layer + 1) % config.no_rope_layer_interval != 0 for layer in layers]
    if len(use_rope) < len(layers):
        raise MorayError(f"config.json: no_rope_layers has {len(use_rope)} entries for {len(layers)} layers")
    attention = config.gqa(chunked=True, rope_interleave=True)
    local = replace(attention, window=config.attention_chunk_size, qk_norm="unit" if config.use_qk_norm else None)
    nope = replace(attention, use_rope=False)
    tuning = None
    if config.attn_temperature_tuning:
        tuning = TemperatureTuning(tokens=config.floor_scale, rate=config.attn_scale)

    moe_layers = config.moe_layers
    if moe_layers is None:
        moe_layers = [layer for layer in layers if (layer + 1) % config.interleave_moe_layer_step == 0]

    return config.spec(
        mixers=[local if use_rope[layer] else nope for layer in layers],
        routing=RoutingSpec(experts=config.num_local_experts, top_k=config.num_experts_per_tok, rule="sigmoid"),
        experts=config.experts(config.intermediate_size, weight_on_input=True),
        query_growth=tuning,
        dense_layers=frozenset(layer for layer in layers if layer not in moe_layers),
        dense_intermediate_size=config.intermediate_size_mlp,
        shared_intermediate_size=config.intermediate_size,
    )


def expert(source: Source, spec: ModelSpec, block: str, index: int) -> ExpertWeights:
    names = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    if not source.has(names[0]):
        return read_expert(source, spec, block, index)
    if spec.experts.weights is Format.FP8_TENSOR:
        return _modelopt_expert(source, spec, names, index)
    return read_stacked(source, spec, names, index, transposed=True)


def _modelopt_expert(source: Source, spec: ModelSpec, names: tuple[str, str], index: int) -> ExpertWeights:
    """ModelOpt's FP8 leaves the experts stacked, with one scale for each stack and one for its inputs."""
    count, hidden, inner = spec.routing.experts, spec.hidden, spec.experts.inner
    gate, up = source.read(names[0], (count, hidden, 2 * inner), E4M3, row=index).T.chunk(2)
    down = source.read(names[1], (count, inner, hidden), E4M3, row=index).T
    first, second = (read_scale(source, f"{name}_weight_scale").view(1, 1) for name in names)
    return ExpertWeights(
        gate=QuantTensor(Format.FP8_TENSOR, gate, first),
        up=QuantTensor(Format.FP8_TENSOR, up, first),
        down=QuantTensor(Format.FP8_TENSOR, down, second),
        input_scale=read_scale(source, f"{names[0]}_input_scale"),
        inner_scale=read_scale(source, f"{names[1]}_input_scale"),
    )


FAMILY = Family(
    architectures=("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
    config=Llama4Config,
    spec=spec,
    expert=expert,
    block="feed_forward",
    router="router",
    shared_expert="shared_expert",
    multimodal=True,
    harmless_keys="vision_config for_llm_compressor",
    harmless_tensors=lambda *_: ("vision_model.", "multi_modal_projector."),
)
