"""A model's shape, read from config.json, in the terms of the shared decoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moray.attention.cache import AttentionSpec
from moray.errors import MorayError
from moray.hub import read_json
from moray.models.rope import Rope
from moray.moe.experts.base import ExpertSpec
from moray.moe.routing import RoutingSpec
from moray.quant.tensor import Format


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab: int
    max_length: int
    eos_ids: frozenset[int]
    eps: float
    tied_embeddings: bool
    attention: AttentionSpec
    rope: Rope
    routing: RoutingSpec
    experts: ExpertSpec
    attention_bias: bool = False
    head_norms: bool = False
    sinks: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @property
    def layers(self) -> int:
        return len(self.attention.windows)

    @property
    def hidden(self) -> int:
        return self.experts.hidden


class HubConfig(BaseModel):
    """The keys of config.json that all families share, in the spellings of transformers 4 and 5."""

    model_config = ConfigDict(protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    num_experts_per_tok: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat
    hidden_act: str = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    rope_parameters: Rope
    quantization_config: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, values: dict[str, Any]) -> dict[str, Any]:
        rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
        if not isinstance(rope, dict):
            return values | {"rope_parameters": rope}
        older = {"rope_theta": values.get("rope_theta"), "rope_type": rope.get("type", "default")}
        return values | {"rope_parameters": older | rope}

    def attention(self, windows: list[int | None] | None = None, scale: float | None = None) -> AttentionSpec:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or dim % 2 or not dim:
            raise MorayError(f"config.json: {heads} heads of size {dim} over {kv_heads} KV heads is not a valid shape")
        if windows is not None and len(windows) != self.num_hidden_layers:
            raise MorayError(f"config.json: layer_types has {len(windows)} entries for {self.num_hidden_layers} layers")
        return AttentionSpec(
            heads, kv_heads, dim, scale or dim**-0.5, tuple(windows or [None] * self.num_hidden_layers)
        )

    def experts(self, inner: int, **extras: Any) -> ExpertSpec:
        return ExpertSpec(self.hidden_size, inner, torch.bfloat16, *stored_formats(self.quantization_config), **extras)

    def spec(self, attention: AttentionSpec, routing: RoutingSpec, experts: ExpertSpec, **extras: Any) -> ModelSpec:
        if self.hidden_act != "silu":
            raise MorayError(f"config.json: hidden_act is {self.hidden_act!r}, and only 'silu' is supported")
        if routing.top_k > routing.experts:
            raise MorayError(f"config.json: num_experts_per_tok is {routing.top_k}, of {routing.experts} experts")
        rope = self.rope_parameters
        return ModelSpec(
            model_type=self.model_type,
            vocab=self.vocab_size,
            max_length=max(self.max_position_embeddings, rope.stretched_length),
            eos_ids=token_ids(self.eos_token_id),
            eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            attention=attention,
            rope=rope,
            routing=routing,
            experts=experts,
            attention_bias=self.attention_bias,
            **extras,
        )


def token_ids(value: object) -> frozenset[int]:
    return frozenset(item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int))


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with ModelOpt's separate file folded in."""
    values, modelopt = read_json(folder / "config.json"), folder / "hf_quant_config.json"
    if not values.get("quantization_config") and modelopt.exists():
        values["quantization_config"] = {"quant_method": "modelopt", **read_json(modelopt).get("quantization", {})}
    return values


def stored_formats(quantization: dict[str, Any] | None) -> tuple[Format, Format]:
    """The formats of the experts' weights and activations that a checkpoint declares."""
    match quantization:
        case None:
            return Format.PLAIN, Format.PLAIN
        case {"quant_method": "mxfp4"}:
            return Format.MXFP4, Format.PLAIN
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            return Format.FP8_BLOCK, Format.FP8_GROUP
        case {"quant_method": "modelopt", "quant_algo": "NVFP4"}:
            return Format.NVFP4, Format.NVFP4
    raise MorayError(
        f"config.json: this {quantization.get('quant_method')!r} quantization is not supported. "
        "Supported are mxfp4, fp8 in 128x128 blocks, and ModelOpt's NVFP4."
    )
