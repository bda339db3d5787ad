"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. From GLM-5.2 on, most layers reuse an earlier choice."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from moray.attention.cache import Sparsity
from moray.errors import MorayError
from moray.models.families import deepseek
from moray.models.families.glm4_lite import Glm4LiteConfig
from moray.models.mixers.base import MixerSpec
from moray.models.mixers.sparse_mla import IndexerSpec, SparseMlaSpec
from moray.models.spec import ModelSpec

IndexerTypes = list[Literal["full", "shared"]]


class V32Config(Glm4LiteConfig):
    first_k_dense_replace: NonNegativeInt = 3
    q_lora_rank: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    indexer_rope_interleave: bool = False
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None

    def has_indexer(self) -> list[bool]:
        """By layer."""
        return [True] * self.num_hidden_layers

    def sparse(self) -> ModelSpec:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise MorayError(f"config.json: RoPE cannot rotate {self.qk_rope_head_dim} of index_head_dim's columns")
        sparsity, full = Sparsity(self.index_topk, self.index_head_dim), self.has_indexer()
        indexer = IndexerSpec(self.index_n_heads, sparsity, self.indexer_rope_interleave)
        mixers: list[MixerSpec] = [
            SparseMlaSpec(**vars(self.mla()), indexer=indexer, own_indexer=count - 1 if own else None)
            for own, count in zip(full, accumulate(map(int, full)), strict=True)
        ]
        return self.spec(mixers=mixers, routing=self.routing(), **self.moe())


class Glm5Config(V32Config):
    indexer_rope_interleave: bool = True
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: IndexerTypes | str | None = None
    index_topk_freq: PositiveInt | None = None
    index_skip_topk_offset: NonNegativeInt = 2

    def has_indexer(self) -> list[bool]:
        """Three keys can say so, and those that are given must agree."""
        layers, pattern, given = self.num_hidden_layers, self.index_topk_pattern, {}
        if isinstance(pattern, str) and set(pattern) - set("FS"):
            raise MorayError(f"config.json: index_topk_pattern takes the letters F and S, not {pattern!r}")
        if self.indexer_types is not None:
            given["indexer_types"] = [kind == "full" for kind in self.indexer_types]
        if pattern is not None:
            given["index_topk_pattern"] = [kind in ("F", "full") for kind in pattern]
        elif every := self.index_topk_freq:
            counts = (max(layer - self.index_skip_topk_offset + 1, 0) for layer in range(layers))
            given["index_topk_freq"] = [count % every == 0 for count in counts]
        for key, full in given.items():
            if len(full) != layers:
                raise MorayError(f"config.json: {key} has {len(full)} entries for {layers} layers")
            if not full[0]:
                raise MorayError(f"config.json: {key} has the first layer reuse a choice of tokens that none has made")
        if len(set(map(tuple, given.values()))) > 1:
            raise MorayError(f"config.json: {' and '.join(given)} give different layers an indexer")
        return next(iter(given.values()), super().has_indexer())


def _unused(spec: ModelSpec, unread: set[str]) -> tuple[str, ...]:
    """A layer that reuses a choice may still have the indexer with which it was trained."""
    reusing = [
        f"model.layers.{layer}.self_attn.indexer."
        for layer, mixer in enumerate(spec.mixers)
        if isinstance(mixer, SparseMlaSpec) and mixer.own_indexer is None
    ]
    return *reusing, *deepseek.prediction_layers(spec, unread)


def v32_spec(values: dict[str, Any]) -> ModelSpec:
    return V32Config.model_validate(values).sparse()


def glm5_spec(values: dict[str, Any]) -> ModelSpec:
    return Glm5Config.model_validate(values).sparse()


V32 = replace(
    deepseek.FAMILY, architectures=("DeepseekV32ForCausalLM",), config=V32Config, spec=v32_spec, float32_router=True
)
GLM5 = replace(
    V32,
    architectures=("GlmMoeDsaForCausalLM",),
    config=Glm5Config,
    spec=glm5_spec,
    harmless_keys=f"{V32.harmless_keys} index_share_for_mtp_iteration",
    implied_keys={**V32.implied_keys, "moe_router_dtype": ("float32",)},
    harmless_tensors=_unused,
)
