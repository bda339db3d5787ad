"""DeepSeek-V4, Flash and Pro: compressed attention, four residual streams, and first layers that route by token id."""

from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moray.attention.cache import Sparsity
from moray.errors import MorayError
from moray.kernels.streams.twins import StreamSpec
from moray.models.families.base import PROJECTIONS, Family, read_expert
from moray.models.families.deepseek_v4.spellings import rename, respell
from moray.models.layers.rope import Rope
from moray.models.loader.checkpoint import Checkpoint, Source
from moray.models.loader.schemes import Modules
from moray.models.mixers.base import MixerSpec
from moray.models.mixers.compressed import CompressedSpec
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.experts.base import ExpertWeights, Scheme
from moray.moe.routing import RoutingSpec
from moray.quant.tensor import Format, QuantTensor, scale_shape

FP4_EXPERTS = {"fp4": Scheme(Format.MXFP4, Format.FP8_ROW), "nvfp4": Scheme(Format.NVFP4, Format.NVFP4)}
"""DeepSeek runs its FP4 experts on FP8 activations. Those that Hopper's kernels take have a scale for each token."""
IN_16_BITS = Modules.of(["compressor", "indexer.wkv", "indexer.wgate", "weights_proj"])


class V4Config(HubConfig):
    head_dim: PositiveInt
    num_key_value_heads: Literal[1] = 1
    attention_bias: Literal[False] = False
    rms_norm_eps: PositiveFloat = 1e-6
    qk_rope_head_dim: PositiveInt
    q_lora_rank: PositiveInt
    o_groups: PositiveInt
    o_lora_rank: PositiveInt
    sliding_window: PositiveInt
    compress_ratios: list[Literal[0, 4, 128]]
    """The layers for multi-token prediction follow the model's own."""
    compress_rope_theta: PositiveFloat
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    hc_mult: PositiveInt
    hc_sinkhorn_iters: PositiveInt
    hc_eps: PositiveFloat
    n_routed_experts: PositiveInt
    n_shared_experts: Literal[1] = 1
    moe_intermediate_size: PositiveInt
    num_hash_layers: NonNegativeInt
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat
    swiglu_limit: PositiveFloat = 10.0
    expert_dtype: Literal["fp4", "fp8", "nvfp4"] = "fp4"
    """It counts beside FP8 dense layers."""

    def ropes(self) -> tuple[Rope, Rope]:
        """Of the layers with a compressor, which alone are stretched, and of the others. Neither has YaRN's gain."""
        given = self.rope_parameters
        if given.attention_factor not in (None, 1) or given.mscale or given.mscale_all_dim:
            raise MorayError("config.json: DeepSeek-V4's RoPE takes no attention_factor or mscale")
        stretched = given.model_copy(update={"rope_theta": self.compress_rope_theta})
        return stretched, Rope(rope_type="default", rope_theta=given.rope_theta)

    def mixers(self) -> list[MixerSpec]:
        heads, layers, rotary_dim = self.num_attention_heads, self.num_hidden_layers, self.qk_rope_head_dim
        if len(self.compress_ratios) < layers:
            raise MorayError(
                f"config.json: compress_ratios has {len(self.compress_ratios)} entries for {layers} layers"
            )
        if heads % self.o_groups:
            raise MorayError(f"config.json: {heads} heads do not make {self.o_groups} equal groups")
        if rotary_dim > self.index_head_dim:
            raise MorayError(f"config.json: RoPE cannot rotate {rotary_dim} of index_head_dim's columns")
        sizes = heads, self.head_dim, rotary_dim, self.q_lora_rank, self.o_groups, self.o_lora_rank, self.sliding_window
        index, ropes = Sparsity(self.index_topk, self.index_head_dim), self.ropes()
        return [
            CompressedSpec(
                *sizes, ratio, self.index_n_heads, index, self.rms_norm_eps, ropes[not ratio], int(not ratio)
            )
            for ratio in self.compress_ratios[:layers]
        ]


def spec(values: dict[str, Any]) -> ModelSpec:
    config = V4Config.model_validate(values)
    experts, top_k, limit = config.n_routed_experts, config.num_experts_per_tok, config.swiglu_limit
    found = config.spec(
        mixers=config.mixers(),
        routing=RoutingSpec(experts, top_k, "sqrt_softplus", renormalise=True, scale=config.routed_scaling_factor),
        experts=config.experts(config.moe_intermediate_size, clamp=limit, slope=1.0, offset=0.0),
        shared_intermediate_size=config.moe_intermediate_size,
        mlp_clamp=limit,
        streams=StreamSpec(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps, config.rms_norm_eps),
        ropes=config.ropes(),
        table_layers=frozenset(range(min(config.num_hash_layers, config.num_hidden_layers))),
    )
    quantization = found.quantization
    if quantization.default.weights is Format.FP8_BLOCK:
        plain = IN_16_BITS.names | ({"wo_a"} if config.model_type == "deepseek_ref" else set())
        ignored = replace(quantization.ignored, names=quantization.ignored.names | plain)
        rules = [(Modules.of(["experts"]), FP4_EXPERTS[config.expert_dtype])] if config.expert_dtype != "fp8" else []
        if config.expert_dtype == "nvfp4":  # NVIDIA leaves the prediction layer as it was
            rules.insert(0, (Modules.of(["mtp.0.mlp.experts"]), FP4_EXPERTS["fp4"]))
        quantization = replace(quantization, rules=tuple(rules), ignored=ignored)
    return replace(found, quantization=quantization, rope=found.rope.model_copy(update={"attention_factor": 1.0}))


def expert(source: Source, model: ModelSpec, block: str, index: int) -> ExpertWeights:
    if model.experts.weights is not Format.MXFP4:
        return read_expert(source, model, block, index)

    def matrix(part: str, rows: int, cols: int) -> QuantTensor:
        name = f"{block}.experts.{index}.{part}.weight"
        if isinstance(source, Checkpoint) and source.has(name) and source.tensor(name).dtype == torch.float8_e4m3fn:
            remedy = """--hf-overrides '{"expert_dtype": "fp8"}'"""
            raise MorayError(f"the experts are stored in FP8, but config.json does not say so: add {remedy}")
        scales = source.read(f"{name}_scale", scale_shape(Format.MXFP4, (rows, cols)), torch.uint8)
        return QuantTensor(Format.MXFP4, source.read(name, (rows, cols // 2), torch.uint8), scales)

    hidden, inner = model.hidden, model.experts.inner
    gate, up, down = map(matrix, PROJECTIONS, (inner, inner, hidden), (hidden, hidden, inner))
    return ExpertWeights(gate, up, down)


def _unused(_: ModelSpec, unread: set[str]) -> tuple[str, ...]:
    """Under `mtp.` lies the prediction layer, or in later releases a DSpark drafter."""
    return "mtp.", "model.mtp.", *(name for name in unread if rename(name).endswith(".wo_a.weight_scale"))


FAMILY = Family(
    architectures=("DeepseekV4ForCausalLM",),
    config=V4Config,
    spec=spec,
    expert=expert,
    router_bias="gate.e_score_correction_bias",
    float32_router=True,
    respell=respell,
    rename=rename,
    stale_scales=(".wo_a",),
    harmless_keys="num_nextn_predict_layers dspark_.*",
    implied_keys={"topk_method": ("noaux_tc",)},
    harmless_tensors=_unused,
)
