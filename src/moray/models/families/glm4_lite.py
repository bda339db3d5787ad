"""GLM-4.7-Flash: DeepSeek-V3 at other sizes, whose config may list the dense layers."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt

from moray.errors import MorayError
from moray.models.families import deepseek
from moray.models.spec import ModelSpec


class Glm4LiteConfig(deepseek.DeepseekConfig):
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def moe(self) -> dict[str, Any]:
        moe, kinds, layers = super().moe(), self.mlp_layer_types, self.num_hidden_layers
        if kinds is not None:
            if len(kinds) != layers:
                raise MorayError(f"config.json: mlp_layer_types has {len(kinds)} entries for {layers} layers")
            moe["dense_layers"] = frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense")
        return moe


def spec(values: dict[str, Any]) -> ModelSpec:
    config = Glm4LiteConfig.model_validate(values)
    return config.spec(mixers=config.mla(), routing=config.routing(), **config.moe())


FAMILY = replace(
    deepseek.FAMILY, architectures=("Glm4MoeLiteForCausalLM",), config=Glm4LiteConfig, spec=spec, float32_router=True
)
