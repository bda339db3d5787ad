"""What a rank would hold, worked out from a model's config alone."""

from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
import torch
from torch import Tensor

from moray.config.engine import EngineConfig
from moray.doctor.facts import typical_node
from moray.engine.kv import demand, page_bytes
from moray.engine.memory import OVERHEAD
from moray.engine.preflight import Blueprint, choose_backends, preflight
from moray.eplb.placement import initial_placement
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware
from moray.models.build import Shard, load_decoder
from moray.models.checkpoint import DummyCheckpoint
from moray.moe.experts.reference import TorchExperts

META = torch.device("meta")
SCRATCH_ROWS = 40
"""A step's scratch memory in rows of the hidden size for each token, beside the transport's. Start-up measures it."""
SAMPLING_BYTES = 40
"""For each logit of a full batch, under the costliest filters."""


@dataclass(frozen=True)
class Estimate:
    """Bytes on each rank."""

    blueprint: Blueprint
    slots: int
    dense: int
    experts: int
    redundant: int
    transport: int
    working: int
    kv_cache: int
    """What the rest leaves, which may be less than nothing."""

    @property
    def kv_tokens(self) -> int:
        return demand(self.blueprint).tokens(self.kv_cache // page_bytes(self.blueprint) - 1)

    @property
    def fits(self) -> bool:
        """With room for one request of `--max-model-len`, or else for one step's tokens."""
        config = self.blueprint.config
        return self.kv_tokens >= (config.max_model_len or min(config.token_budget, self.blueprint.max_length))


class _Shapes(DummyCheckpoint):
    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        return torch.empty(shape if row is None else shape[1:], dtype=dtype, device=META)


def _bytes(value: object, seen: set[int]) -> int:
    if isinstance(value, Tensor):
        fresh = id(value) not in seen
        seen.add(id(value))
        return value.nbytes * fresh
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return sum(_bytes(part, seen) for part in value) if isinstance(value, list | tuple) else 0


def estimate(config: EngineConfig, memory: int) -> Estimate:
    """For a settled config, on ranks that each have a share of a card, or the whole, of `memory` bytes."""
    names = choose_backends(config, GroupHardware.on_nodes_like(typical_node(), config))
    blueprint = preflight(config.model_copy(update={"load_format": "dummy"}), names)
    spec, size, backends = blueprint.spec, config.group_size, blueprint.backends
    needed, slots = (
        initial_placement(1, spec.routing.experts, size, spare).shape[2]
        for spare in (0, config.eplb_config.num_redundant_experts)
    )
    # The real loader, on tensors without storage and with every slot empty, gives all but the experts.
    empty = np.full((spec.layers, 1, 1), -1)
    shard = Shard(empty, 0, META, blueprint.experts, TorchExperts, config.tensor_parallel_size)
    decoder = load_decoder(replace(blueprint.weights, source=_Shapes(0)), shard, lambda _: None)
    layers = decoder.moe_layers
    dense = _bytes([decoder, [layer.router.weight for layer in layers]], set())
    slot = _bytes([layer.experts.record(0) for layer in layers], set())

    transport = backends.buffer_bytes(backends.wire(config, blueprint.experts, spec.routing.top_k, slots), size)
    transport += config.eplb_config.staging_bytes * config.enable_eplb
    step = SCRATCH_ROWS * config.token_budget * spec.hidden * blueprint.experts.dtype.itemsize
    working = max(step, SAMPLING_BYTES * config.max_num_seqs * spec.vocab) + OVERHEAD * (config.device == "cuda")
    share = int(memory * config.gpu_memory_utilization / config.ranks_per_gpu) if config.device == "cuda" else memory
    left = share - dense - slots * slot - transport - working
    cache = min(left, config.kv_cache_memory_bytes or left)
    return Estimate(blueprint, slots, dense, needed * slot, (slots - needed) * slot, transport, working, cache)


def smallest_group(found: Estimate, memory: int) -> int | None:
    """The fewest ranks in an expert group with which these settings fit; None if no number does."""
    config, parts = found.blueprint.config, found.blueprint.config.tensor_parallel_size
    limit = found.blueprint.spec.routing.experts + config.eplb_config.num_redundant_experts
    room = found.kv_cache + found.experts + found.redundant + found.transport
    slot = (found.experts + found.redundant) / found.slots
    for size in range(config.group_size + parts, limit + 1, parts):
        if -(-limit // size) * slot <= room:
            larger = config.model_copy(update={"data_parallel_size": size // parts, "expert_parallel_size": size})
            with suppress(MorayError):  # the transport does not take this many ranks
                if estimate(larger, memory).fits:
                    return size
    return None
