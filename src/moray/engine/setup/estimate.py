"""What a rank would hold, worked out from a model's config alone."""

from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
import torch
from torch import Tensor

from moray.attention.backends import HOPPER_MLA, HOPPER_SPARSE, TRITON_SPARSE
from moray.config.engine import EngineConfig
from moray.doctor.facts import typical_node
from moray.engine.runner.graphs import bucket_sizes
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.setup.capture import step_planner
from moray.engine.setup.drafts import backlog_bytes, draft_logits_bytes, draft_rows
from moray.engine.setup.kv_cache import demand, divide
from moray.engine.setup.memory import MARGIN, OVERHEAD, STANDBY_BYTES
from moray.engine.setup.preflight import ResolvedConfig, choose_backends, preflight
from moray.engine.setup.scratch import graph_bytes, sampling_bytes, step_bytes
from moray.eplb.files import saved_placement
from moray.eplb.placement import initial_placement
from moray.errors import MorayError
from moray.kernels.dense.twins import Projector
from moray.kernels.ops import Ops
from moray.kernels.sampling.state import SamplingState
from moray.messages.groups import BackendNames
from moray.messages.hardware import GroupHardware, NodeFacts
from moray.models.loader.build import Builder, Shard
from moray.models.loader.checkpoint import DummyCheckpoint
from moray.models.registry import StoredModel
from moray.moe.experts.reference import TorchExperts
from moray.quant.matrix import BlockMatrix, Matrix, Weight
from moray.quant.rows import InputFormat

META = torch.device("meta")


@dataclass(frozen=True)
class Estimate:
    """Bytes on each rank."""

    resolved: ResolvedConfig
    hardware: GroupHardware
    backends: BackendNames
    planner: StepPlanner
    slots: int
    dense: int
    experts: int
    redundant: int
    transport: int
    working: int
    graphs: int
    kv_cache: int
    """What the rest leaves, which may be less than nothing."""

    @property
    def kv_tokens(self) -> int:
        return demand(self.resolved).tokens(divide(self.resolved, self.kv_cache).pages - 1)

    @property
    def state_slots(self) -> int:
        """For running sequences and for snapshots. They are part of `kv_cache`."""
        return max(divide(self.resolved, self.kv_cache).state_slots - 1, 0)

    @property
    def fits(self) -> bool:
        """With room for one request of `--max-model-len`, or else for one step's tokens."""
        config = self.resolved.config
        return self.kv_tokens >= (config.max_model_len or min(config.token_budget, self.resolved.max_length))


class _Shapes(DummyCheckpoint):
    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        return torch.empty(shape if row is None else shape[1:], dtype=dtype, device=META)


class _PackedForHopper(Projector):
    def pack(self, weight: Matrix, takes: InputFormat, dtype: torch.dtype) -> Weight:
        return (takes.quantised and BlockMatrix.of(weight)) or weight


def _bytes(value: object, seen: set[torch.UntypedStorage]) -> int:
    if isinstance(value, Tensor):
        storage = value.untyped_storage()  # which views share
        if storage in seen:
            return 0
        seen.add(storage)
        return storage.nbytes()
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return sum(_bytes(part, seen) for part in value) if isinstance(value, list | tuple) else 0


def estimate(
    config: EngineConfig, memory: int, node: NodeFacts | None = None, model: StoredModel | None = None
) -> Estimate:
    """For a settled config on such nodes. A rank has a share of a card, or the whole, of `memory` bytes."""
    hardware = GroupHardware.on_nodes_like(node or typical_node(), config)
    model = model or StoredModel(config)
    names = choose_backends(config, hardware, model)
    resolved = preflight(config.model_copy(update={"load_format": "dummy"}), names, model)
    spec, size, backends = resolved.spec, config.group_size, resolved.backends
    needed = initial_placement(1, spec.routing.experts, size, 0).shape[2]
    slots = resolved.placement(saved_placement(config.eplb_config, size)).shape[2]
    # The real loader, on tensors without storage and with every slot empty, gives all but the experts.
    empty = np.full((resolved.num_moe_layers, 1, 1), -1)
    shard = Shard(empty, 0, META, resolved.experts, TorchExperts, config.tensor_parallel_size)
    ops = replace(Ops.twins(), project=_PackedForHopper(False)) if names.hopper else Ops.twins()
    build = Builder(replace(resolved.weights, source=_Shapes(0)), shard, ops)
    decoder = build.decoder([build.layer(index) for index in range(spec.num_layers)])
    decoders, backlog = [decoder], 0
    if resolved.drafter:
        draft_model = resolved.drafter.load(decoder, build.weights, shard, draft_rows(config))
        decoders.append(draft_model)
        backlog = backlog_bytes(draft_model)
    layers = [layer for one in decoders for layer in one.moe_layers]
    dense = _bytes([decoders, [layer.router.weight for layer in layers]], set())
    slot = sum(part.nbytes for layer in layers for part in layer.experts.record(0))

    wire = resolved.wire(slots)
    mixes = names.attention in ("hopper", HOPPER_MLA, HOPPER_SPARSE, TRITON_SPARSE)
    planner = step_planner(config, backends, wire, bucket_sizes(config, backends, attention_mixes=mixes))
    graphs, transport = int(MARGIN * graph_bytes(resolved, wire, planner)), backends.buffer_bytes(wire, size)
    if config.enable_eplb:
        transport += config.eplb_config.staging_bytes
    step = step_bytes(resolved, wire, -(-config.token_budget // config.tensor_parallel_size))
    working = int(MARGIN * max(step, sampling_bytes(resolved)))
    working += SamplingState.allocate(config.sequences, spec.vocab, META, META).nbytes
    if config.speculative_config.method:
        working += draft_logits_bytes(config, spec) + backlog
    share = memory
    if config.device == "cuda":
        working += OVERHEAD
        if config.enable_standby and not names.reformable and size > 1:
            transport += STANDBY_BYTES
        share = int(memory * config.gpu_memory_utilization / config.ranks_per_gpu)
    left = share - dense - slots * slot - transport - working - graphs
    cache = min(left, config.kv_cache_memory_bytes or left)
    parts = dense, needed * slot, (slots - needed) * slot, transport, working, graphs, cache
    return Estimate(resolved, hardware, names, planner, slots, *parts)


def smallest_group(found: Estimate, memory: int) -> int | None:
    """The fewest ranks in an expert group with which these settings fit; None if no number does.

    A placement file is for one size of group, so the larger ones start from the even split.
    """
    config, parts = found.resolved.config, found.resolved.config.tensor_parallel_size
    unplaced = config.eplb_config.model_copy(update={"placement_file": None})
    config, node = config.model_copy(update={"eplb_config": unplaced}), found.hardware.ranks[0].facts
    limit = found.resolved.spec.routing.experts + config.eplb_config.num_redundant_experts
    room = found.kv_cache + found.experts + found.redundant + found.transport + found.graphs
    slot = (found.experts + found.redundant) / found.slots
    for size in range(config.group_size + parts, limit + 1, parts):
        if -(-limit // size) * slot <= room:
            with suppress(MorayError):  # the transport does not take this many ranks
                if estimate(config.for_group(size), memory, node, found.resolved.model).fits:
                    return size
    return None
