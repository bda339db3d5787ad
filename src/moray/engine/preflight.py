"""Everything that can be decided, and refused, before any weight is loaded."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from moray.attention.cache import AttentionSpec
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import fetch
from moray.models.load import open_weights, read_spec
from moray.models.spec import ModelSpec
from moray.models.weights import Weights
from moray.moe.backends import Choice, choose
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.formats import resolve_formats

GPU_HEAD_DIMS = (64, 128, 256, 576)  # the last is latent attention's


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig
    folder: Path
    weights: Weights
    experts: ExpertSpec
    """As they will run, which the flags may make differ from how they are stored."""
    backends: Choice

    @property
    def spec(self) -> ModelSpec:
        return self.weights.spec

    @property
    def attention(self) -> AttentionSpec:
        """One rank's share."""
        return self.spec.attention.shard(self.config.tensor_parallel_size)

    @property
    def max_length(self) -> int:
        return self.config.max_model_len or self.spec.max_length


def preflight(config: EngineConfig, capability: int | None = None, *, check: bool = True) -> Blueprint:
    """For a settled config. The weights are downloaded only once the small files have passed.

    `check` walks every tensor's header, which one process can do for all.
    """
    spec = read_spec(fetch(config, weights=False))
    if (config.max_model_len or 0) > spec.max_length:
        raise MorayError(f"--max-model-len {config.max_model_len} is beyond the model's {spec.max_length} positions")
    if config.group_size > spec.routing.experts + config.eplb_config.num_redundant_experts:
        raise MorayError(
            f"an expert group of {config.group_size} ranks has more ranks than the model's {spec.routing.experts} "
            "experts: lower --expert-parallel-size"
        )
    heads, kv_heads, parts = spec.attention.heads, spec.attention.kv_heads, config.tensor_parallel_size
    if heads % parts or (kv_heads % parts and parts % kv_heads):
        raise MorayError(
            f"--tensor-parallel-size {parts} does not divide {heads} heads with {kv_heads} KV heads evenly"
        )
    stored = spec.experts
    formats = resolve_formats(stored.weights, stored.activations, config.quantization, config.moe_activations)
    experts = replace(stored, dtype=getattr(torch, config.dtype), weights=formats[0], activations=formats[1])
    experts = replace(experts, static_scales=stored.static_scales and experts.activations is stored.activations)
    experts.check()
    backends = choose(config, experts, spec.routing.top_k, capability, stored.activations)
    fp8_cache = config.kv_cache_dtype == "fp8"
    if capability is not None and spec.latent and not (config.deterministic or fp8_cache or find_spec("flashinfer")):
        raise MorayError("latent attention on GPUs needs FlashInfer, which comes with the `cuda` extra")
    if capability is not None and capability < 89 and fp8_cache:
        raise MorayError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later")
    if config.device == "cuda" and spec.attention.head_dim not in GPU_HEAD_DIMS:
        raise MorayError(f"attention on GPUs takes heads of size {GPU_HEAD_DIMS}, not {spec.attention.head_dim}")

    dummy = config.load_format == "dummy"
    folder = fetch(config, weights=not dummy)
    weights = open_weights(folder, spec, dummy_seed=config.seed if dummy else None)
    weights = replace(weights, wire_format=backends.format)
    if check and not dummy:
        weights.check()
    return Blueprint(config, folder, weights, backends.spec, backends)


def preflight_here(config: EngineConfig) -> None:
    """For ranks that will run on this machine: fail now rather than after Ray has started."""
    gpus = torch.cuda.device_count()
    settled = config.settle(gpus)
    if settled.device == "cuda" and not gpus:
        raise MorayError("--device cuda needs a GPU, and torch sees none on this machine")
    preflight(settled)
