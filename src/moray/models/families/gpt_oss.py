"""gpt-oss: attention sinks, a sliding window in every other layer, biases throughout, and a clamped SwiGLU."""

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
    windows = [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    return config.spec(
        mixers=[config.gqa(window=window, sinks=True) for window in windows],
        routing=RoutingSpec(experts=config.num_local_experts, top_k=config.num_experts_per_tok, rule="topk_softmax"),
        experts=config.experts(config.intermediate_size, bias=True, clamp=config.swiglu_limit),
    )


def expert(source: Source, spec: ModelSpec, block: str, index: int) -> ExpertWeights:
    count, hidden, inner = spec.routing.experts, spec.hidden, spec.experts.inner

    def matrices(name: str, rows: int, cols: int, *kept: slice) -> list[QuantTensor]:
        """Each of these sets of rows of this expert's `[rows, cols]` matrix. Unquantised, it is stored transposed."""
        if spec.experts.weights is not Format.MXFP4:
            whole = source.read(name, (count, cols, rows), row=index).T
            return [QuantTensor.plain(whole[keep]) for keep in kept]
        codes = source.read(f"{name}_blocks", (count, rows, cols // 32, 16), torch.uint8, row=index)
        scales = source.read(f"{name}_scales", (count, rows, cols // 32), torch.uint8, row=index)
        return [QuantTensor(Format.MXFP4, codes.flatten(1)[keep], scales[keep]) for keep in kept]

    gate_up_proj = f"{block}.experts.gate_up_proj"
    down_proj = f"{block}.experts.down_proj"
    gate_rows, up_rows = slice(0, None, 2), slice(1, None, 2)  # they alternate in gate_up_proj
    gate_up_bias = source.read(f"{gate_up_proj}_bias", (count, 2 * inner), row=index)
    gate, up = matrices(gate_up_proj, 2 * inner, hidden, gate_rows, up_rows)
    (down,) = matrices(down_proj, hidden, inner, slice(None))
    return ExpertWeights(
        gate=gate,
        up=up,
        down=down,
        gate_bias=gate_up_bias[gate_rows],
        up_bias=gate_up_bias[up_rows],
        down_bias=source.read(f"{down_proj}_bias", (count, hidden), row=index),
    )


FAMILY = Family(
    architectures=("GptOssForCausalLM",),
    config=GptOssConfig,
    spec=spec,
    expert=expert,
    router="router",
    router_bias="router.bias",
    harmless_keys="experts_per_token initial_context_length",  # second names, for OpenAI's own code
    implied_keys={"swiglu_alpha": (1.702,)},
)
