"""gpt-oss: attention sinks, alternating windows, biases throughout, and a clamped activation."""

from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt

from moray.models.families.base import Family
from moray.models.loader.checkpoint import Source
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.experts.base import ExpertWeights
from moray.moe.routing import RoutingSpec
from moray.quant.tensor import Format, QuantTensor


class GptOssConfig(HubConfig):
    intermediate_size: PositiveInt
    num_local_experts: PositiveInt
    sliding_window: PositiveInt
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    swiglu_limit: PositiveFloat = 7.0
    attention_bias: bool = True


def spec(values: dict[str, Any]) -> ModelSpec:
    config = GptOssConfig.model_validate(values)
    return config.spec(
        config.attention(
            [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
        ),
        RoutingSpec(config.num_local_experts, config.num_experts_per_tok, "topk_softmax"),
        config.experts(config.intermediate_size, bias=True, clamp=config.swiglu_limit),
        sinks=True,
    )


def expert(source: Source, spec: ModelSpec, block: str, index: int) -> ExpertWeights:
    count, hidden, inner = spec.routing.experts, spec.hidden, spec.experts.inner

    def matrix(name: str, rows: int, cols: int, keep: slice) -> QuantTensor:
        if spec.experts.weights is not Format.MXFP4:
            return QuantTensor.plain(source.read(name, (count, cols, rows), row=index).T[keep])
        codes = source.read(f"{name}_blocks", (count, rows, cols // 32, 16), torch.uint8, row=index)
        scales = source.read(f"{name}_scales", (count, rows, cols // 32), torch.uint8, row=index)
        return QuantTensor(Format.MXFP4, codes.flatten(1)[keep], scales[keep])

    first, second = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    gate, up = slice(0, None, 2), slice(1, None, 2)  # their rows alternate
    bias = source.read(f"{first}_bias", (count, 2 * inner), row=index)
    return ExpertWeights(
        matrix(first, 2 * inner, hidden, gate),
        matrix(first, 2 * inner, hidden, up),
        matrix(second, hidden, inner, slice(None)),
        bias[gate],
        bias[up],
        source.read(f"{second}_bias", (count, hidden), row=index),
    )


FAMILY = Family(("GptOssForCausalLM",), spec, expert, router="router", router_bias="router.bias")
