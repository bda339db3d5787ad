"""Everything that can be decided, and refused, before any weight is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from moray.attention.backends import FLASHINFER_MLA, HOPPER_MLA, choose_attention
from moray.attention.cache import FP8, AttentionSpec
from moray.attention.mla import HopperMla
from moray.attention.state import StateSpec
from moray.config.engine import EngineConfig
from moray.doctor.facts import gather
from moray.engine.setup.drafts import all_experts, stored_drafter
from moray.eplb.placement import Placement, check_model, initial_placement, with_layers
from moray.errors import MorayError
from moray.kernels.gdn.operands import GPU_HEAD_DIM, GPU_TAPS
from moray.kernels.moe.tiles import router_obstacle
from moray.messages.groups import BackendNames
from moray.messages.hardware import GroupHardware
from moray.models.drafters import mtp
from moray.models.drafters.base import StoredDrafter
from moray.models.layers.streams import check_streams_for_gpus
from moray.models.loader.weights import Weights
from moray.models.mixers.compressed import CompressedSpec
from moray.models.mixers.sparse_mla import SparseMlaSpec
from moray.models.registry import StoredModel, open_weights
from moray.models.spec import ModelSpec
from moray.moe.backends import MoeChoice, choose, resolve
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.formats import under_flags
from moray.moe.table import EXPERTS, FLASHINFER
from moray.moe.transports.base import TransportSpec

GPU_HEAD_DIMS = (64, 128, 256, 576)  # the last is latent attention's
GPU_STATE_SHAPE = (GPU_HEAD_DIM, GPU_HEAD_DIM, GPU_TAPS)


@dataclass(frozen=True)
class ResolvedConfig:
    config: EngineConfig
    model: StoredModel
    weights: Weights
    experts: ExpertSpec
    """As they will run, which the flags may make differ from how they are stored."""
    backends: MoeChoice
    attention_backend: str
    drafter: StoredDrafter | None = None

    @property
    def folder(self) -> Path:
        return self.model.files.folder

    @property
    def spec(self) -> ModelSpec:
        return self.weights.spec

    @property
    def attention(self) -> AttentionSpec:
        """One rank's share."""
        dtype, shard = self.experts.dtype, self.spec.attention.shard(self.config.tensor_parallel_size)
        return shard.in_cache(dtype, FP8 if self.config.kv_cache_dtype == "fp8" else dtype)

    @property
    def state(self) -> StateSpec | None:
        """One rank's share."""
        return self.spec.state and self.spec.state.shard(self.config.tensor_parallel_size)

    @property
    def max_length(self) -> int:
        return self.config.max_model_len or self.spec.max_length

    @property
    def num_moe_layers(self) -> int:
        """Of a placement: the model's, and then the draft model's."""
        return self.spec.num_moe_layers + (self.drafter.spec.num_moe_layers if self.drafter else 0)

    def placement(self, given: Placement | None) -> Placement:
        """The given one, which must suit the model, with or without `mtp`. None stands for the even split."""
        layers, experts, config = self.num_moe_layers, self.spec.routing.experts, self.config
        if given is None:
            return initial_placement(layers, experts, config.group_size, config.eplb_config.num_redundant_experts)
        if (self.spec.model_type in mtp.NAMES or self.spec.streams) and len(given) - self.spec.num_moe_layers in (0, 1):
            given = with_layers(given, layers)
        check_model(given, layers, experts)
        return given

    def wire(self, slots: int) -> TransportSpec:
        return self.backends.wire(self.config, self.experts, self.spec.routing.top_k, slots)


def choose_backends(config: EngineConfig, hardware: GroupHardware, model: StoredModel | None = None) -> BackendNames:
    """For one group of a settled config, from the model's small files. It needs none of the libraries itself."""
    model = model or StoredModel(config)
    spec = model.spec
    experts = _check_model(config, spec, stored_drafter(config, model))
    choice, passed_over = choose(config, experts, spec.routing.top_k, hardware)
    obstacles = FLASHINFER.obstacles(hardware)
    attention, passed_over_attention = choose_attention(config, spec.attention, hardware, obstacles)
    transport, checks = choice.transport, []
    if transport.library:
        checks.append(transport.library.module)
    if choice.experts.library is FLASHINFER:
        checks.append(choice.experts.name)
    if attention == FLASHINFER_MLA:
        checks.append(attention)
    return BackendNames(
        transport.name,
        choice.experts.name,
        attention,
        hopper=choice.spec.hopper,
        reformable=transport.reopens,
        opens_early=transport.maps_peers,
        checks=tuple(checks),
        passed_over=passed_over | passed_over_attention | _unfit_kernels(config, spec, attention, hardware),
    )


def _unfit_kernels(config: EngineConfig, spec: ModelSpec, attention: str, hardware: GroupHardware) -> dict[str, str]:
    """Hopper's kernels within the chosen back ends that do not take this model, with the reasons."""
    found, routing = {}, spec.routing
    if config.device == "cuda" and 90 in hardware.capabilities:
        drops_groups = routing.top_groups < routing.groups
        if reason := router_obstacle(routing.experts, spec.hidden, routing.top_k, routing.rule, drops_groups):
            found["hopper_router"] = f"{reason}; Triton's router runs instead"
    if attention == HOPPER_MLA and spec.latent:
        keys, values = spec.latent.qk_nope_head_dim, spec.latent.v_head_dim
        if not HopperMla.expands((keys, values), deterministic=False):
            found["hopper_mla_expanded"] = (
                f"it takes no heads with keys of {keys} and values of {values}; prompts take the slower absorbed form"
            )
    return found


def check_newcomers(backends: BackendNames, hardware: GroupHardware) -> None:
    """Raise unless all these ranks can run the kernels that the group's earlier ranks chose."""
    obstacles = EXPERTS[backends.experts].obstacles(hardware)
    if backends.hopper and (others := hardware.capabilities - {90}):
        obstacles.append(f"they are Hopper's, and a GPU has compute capability {min(others) / 10}")
    if obstacles:
        raise MorayError(f"a new rank cannot run its group's {backends.experts} experts: {'; '.join(obstacles)}")


def preflight(
    config: EngineConfig, backends: BackendNames, model: StoredModel | None = None, *, check: bool = True
) -> ResolvedConfig:
    """For a settled config. The weights are downloaded only once the small files have passed.

    `check` walks every tensor's header, which one process can do for all.
    """
    model = model or StoredModel(config)
    spec, drafter = model.spec, stored_drafter(config, model)
    experts = replace(_check_model(config, spec, drafter), hopper=backends.hopper)
    choice = resolve(config, experts, spec.routing.top_k, backends.transport, backends.experts)
    dummy = config.load_format == "dummy"
    weights = open_weights(model.files.folder, spec, dummy_seed=config.seed or 0) if dummy else model.weights
    weights = replace(weights, wire_format=choice.format, fp8_cache=config.kv_cache_dtype == "fp8")
    if check and not dummy:
        weights.check()
        if drafter:
            drafter.check(weights)
    return ResolvedConfig(config, model, weights, choice.spec, choice, backends.attention, drafter)


def preflight_here(config: EngineConfig, *, check: bool = True) -> ResolvedConfig:
    """For ranks that will run on this machine: fail now rather than after Ray has started."""
    facts = gather()
    settled = config.settle(len(facts.gpus))
    if settled.device == "cuda" and not facts.gpus:
        raise MorayError("--device cuda needs a GPU, and torch sees none on this machine")
    hardware = GroupHardware.on_nodes_like(facts, settled)
    model = StoredModel(settled)
    return preflight(settled, choose_backends(settled, hardware, model), model, check=check)


def _check_model(config: EngineConfig, spec: ModelSpec, drafter: StoredDrafter | None) -> ExpertSpec:
    """Raises unless the flags suit the model. Gives its experts in the formats that they ask for."""
    if (config.max_model_len or 0) > spec.max_length:
        raise MorayError(f"--max-model-len {config.max_model_len} is beyond the model's {spec.max_length} positions")
    if config.group_size > spec.routing.experts + config.eplb_config.num_redundant_experts:
        raise MorayError(
            f"an expert group of {config.group_size} ranks has more ranks than the model's {spec.routing.experts} "
            "experts: lower --expert-parallel-size"
        )
    parts = config.tensor_parallel_size
    if isinstance(mixer := spec.mixers[0], CompressedSpec):
        mixer.check(parts, gpu=config.device == "cuda")
    else:
        _check_attention(config, spec.attention)
    if spec.streams and config.device == "cuda":
        check_streams_for_gpus(spec.streams, spec.hidden)
    if drafter and not spec.streams:
        _check_attention(config, drafter.spec.attention, " in the draft model")
    if state := spec.state:
        if state.key_heads % parts:
            raise MorayError(
                f"--tensor-parallel-size {parts} does not divide {state.key_heads} linear key heads evenly"
            )
        if config.device == "cuda" and (shape := (state.key_dim, state.value_dim, state.taps)) != GPU_STATE_SHAPE:
            raise MorayError(f"a gated delta net on GPUs has keys, values and taps of {GPU_STATE_SHAPE}, not {shape}")
    if config.device == "cuda" and isinstance(spec.latent, SparseMlaSpec):
        spec.latent.indexer.check_for_gpus()
    experts = under_flags(all_experts(spec, drafter), config.quantization, config.moe_activations)
    experts = replace(experts, dtype=getattr(torch, config.dtype))
    experts.check()
    return experts


def _check_attention(config: EngineConfig, attention: AttentionSpec, where: str = "") -> None:
    heads, kv_heads, parts = attention.heads, attention.kv_heads, config.tensor_parallel_size
    if heads % parts or (kv_heads % parts and parts % kv_heads):
        raise MorayError(
            f"--tensor-parallel-size {parts} does not divide {heads} heads with {kv_heads} KV heads evenly{where}"
        )
    if config.device == "cuda" and attention.head_dim not in GPU_HEAD_DIMS:
        raise MorayError(f"attention on GPUs takes heads of size {GPU_HEAD_DIMS}, not {attention.head_dim}{where}")
