"""A model's shape, read from config.json, in the terms of the shared decoder."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from moray.attention.cache import AttentionSpec
from moray.attention.state import StateSpec
from moray.errors import MorayError
from moray.hub import read_json
from moray.kernels.streams.twins import StreamSpec
from moray.models.layers.rope import Rope
from moray.models.loader.schemes import Quantization
from moray.models.loader.tools import read_quantization
from moray.models.mixers.base import MixerSpec
from moray.models.mixers.gqa import GqaSpec
from moray.models.mixers.mla import MlaSpec
from moray.moe.experts.base import ExpertSpec
from moray.moe.routing import RoutingSpec


class TemperatureTuning(NamedTuple):
    """Llama 4 scales the queries of its NoPE layers by 1 + rate * log(1 + floor((position + 1) / tokens))."""

    tokens: int
    rate: float


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab: int
    max_length: int
    eos_ids: frozenset[int]
    eps: float
    tied_embeddings: bool
    mixers: tuple[MixerSpec, ...]
    """One for each layer."""
    rope: Rope
    routing: RoutingSpec
    experts: ExpertSpec
    quantization: Quantization
    zero_centred_norms: bool = False
    """The RMS norms multiply by 1 + weight."""
    query_growth: TemperatureTuning | None = None
    dense_layers: frozenset[int] = frozenset()
    """Those with a plain MLP in place of experts."""
    dense_intermediate_size: int = 0
    shared_intermediate_size: int = 0
    """Of the shared expert; 0 for none."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    mtp_layers: int = 0
    """So many layers after the last may be there for multi-token prediction, with nothing else to tell them by."""
    streams: StreamSpec | None = None
    """None for the usual single residual."""
    ropes: tuple[Rope, ...] = ()
    """Where layers turn by different frequencies: these stand side by side in a step's table, in place of `rope`'s."""
    table_layers: frozenset[int] = frozenset()
    """Those whose experts follow from the token's id."""
    mlp_clamp: float | None = None
    """Of the shared expert's SwiGLU."""

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    @cached_property
    def moe_layers(self) -> list[int]:
        return [index for index in range(self.num_layers) if index not in self.dense_layers]

    @property
    def num_moe_layers(self) -> int:
        """Those with experts, which are the ones that a placement counts."""
        return len(self.moe_layers)

    @property
    def hidden(self) -> int:
        return self.experts.hidden

    @cached_property
    def attention(self) -> AttentionSpec:
        """Of the layers with a paged cache."""
        caches = [mixer.cache for mixer in self.mixers if isinstance(mixer.cache, AttentionSpec)]
        return caches[0].joined(caches)

    @cached_property
    def state(self) -> StateSpec | None:
        """Of the layers with a recurrent state, which are all alike."""
        caches = [mixer.cache for mixer in self.mixers if isinstance(mixer.cache, StateSpec)]
        if not caches:
            return None
        (shape,) = set(caches)
        return replace(shape, layers=len(caches))

    def cache_index(self, layer: int) -> int:
        """That layer's place among those of `attention`, or of `state`."""
        kinds = [type(mixer.cache) for mixer in self.mixers]
        return kinds[:layer].count(kinds[layer])

    @cached_property
    def latent(self) -> MlaSpec | None:
        return next((mixer for mixer in self.mixers if isinstance(mixer, MlaSpec)), None)

    @cached_property
    def rotary_dim(self) -> int:
        """The columns of a head that RoPE rotates. All layers share one table."""
        return max(mixer.rotary_dim for mixer in self.mixers)

    @cached_property
    def partial_rotary_factor(self) -> float:
        return next((mixer.partial_rotary_factor for mixer in self.mixers if isinstance(mixer, GqaSpec)), 1.0)


PARTIAL_ROTARY_FACTOR = AliasChoices(AliasPath("rope_parameters", "partial_rotary_factor"), "partial_rotary_factor")
"""Where a config may give it. The first counts."""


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

    def gqa(self, scale: float | None = None, **features: Any) -> GqaSpec:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or dim % 2 or not dim:
            raise MorayError(f"config.json: {heads} heads of size {dim} over {kv_heads} KV heads is not a valid shape")
        scale = scale or dim**-0.5
        return GqaSpec(heads, kv_heads, dim, scale, self.rms_norm_eps, bias=self.attention_bias, **features)

    def experts(self, inner: int, **extras: Any) -> ExpertSpec:
        """Their formats are settled by `read_spec`, which knows their names."""
        return ExpertSpec(self.hidden_size, inner, torch.bfloat16, **extras)

    def spec(
        self, mixers: MixerSpec | list[MixerSpec], routing: RoutingSpec, experts: ExpertSpec, **extras: Any
    ) -> ModelSpec:
        """`mixers` has each layer's, or is the one that all have."""
        layers = self.num_hidden_layers
        mixers = mixers if isinstance(mixers, list) else [mixers] * layers
        if len(mixers) != layers:
            raise MorayError(f"config.json: layer_types has {len(mixers)} entries for {layers} layers")
        if not any(isinstance(mixer.cache, AttentionSpec) for mixer in mixers):
            raise MorayError("config.json: no layer has attention")
        if self.hidden_act != "silu":
            raise MorayError(f"config.json: hidden_act is {self.hidden_act!r}, and only 'silu' is supported")
        if routing.top_k > routing.experts:
            raise MorayError(f"config.json: num_experts_per_tok is {routing.top_k}, of {routing.experts} experts")
        if len(extras.get("dense_layers", ())) == layers:
            raise MorayError("config.json: no layer has experts")
        routing.check()
        rope = self.rope_parameters
        spec = ModelSpec(
            model_type=self.model_type,
            vocab=self.vocab_size,
            max_length=max(self.max_position_embeddings, rope.stretched_length),
            eos_ids=token_ids(self.eos_token_id),
            eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            mixers=tuple(mixers),
            rope=rope,
            routing=routing,
            experts=experts,
            quantization=read_quantization(self.quantization_config),
            **extras,
        )
        head_dim = spec.attention.head_dim
        if spec.rotary_dim % 2 or not 0 < spec.rotary_dim <= head_dim:
            raise MorayError(f"config.json: RoPE cannot rotate {spec.rotary_dim} of {head_dim} columns")
        return spec


def token_ids(value: object) -> frozenset[int]:
    """A config gives one id, a list of them, or none."""
    items = value if isinstance(value, list) else [value]
    return frozenset(item for item in items if isinstance(item, int))


def text_model(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config's keys, under those of its `text_config`. A null there hides no value outside."""
    text = values.get("text_config")
    if not isinstance(text, dict):
        return values
    return values | {key: value for key, value in text.items() if value is not None or key not in values}


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with ModelOpt's separate file folded in."""
    values, modelopt = read_json(folder / "config.json"), folder / "hf_quant_config.json"
    own = values.get("quantization_config")
    # Only that file may say which layers of a mixed checkpoint have which format.
    partial = isinstance(own, dict) and own.get("quant_algo") == "MIXED_PRECISION" and "quantized_layers" not in own
    if (not own or partial) and modelopt.exists():
        values["quantization_config"] = {"quant_method": "modelopt", **read_json(modelopt).get("quantization", {})}
    return values
