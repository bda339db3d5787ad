"""Bringing a rank up: load, compile, size the KV cache, join the group, capture graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moray.comm.group import Group, meet
from moray.comm.replica import Alone, TensorParallel
from moray.config.engine import EngineConfig
from moray.doctor.checks import check_node
from moray.engine.grammar import Grammars
from moray.engine.kv import cache_pages, make_attention, make_scheduler
from moray.engine.loop import Engine
from moray.engine.mover import Mover
from moray.engine.preflight import preflight
from moray.engine.runner import Runner
from moray.engine.warmup import warm_up
from moray.eplb.placement import Placement, check_model, initial_placement
from moray.messages.plan import StepPlan
from moray.messages.requests import PAGE_SIZE
from moray.messages.status import ModelInfo, RankInfo
from moray.models.build import Shard, load_decoder

Progress = Callable[[str, float], None]
"""Takes what the rank is doing, and how much of that is done."""


@dataclass(frozen=True)
class Seat:
    """A rank's place in its group and on its machine."""

    rank: int
    device: torch.device
    store: dist.Store
    node_ranks: int = 1
    """How many ranks share this machine's memory."""
    placement: Placement | None = None


@torch.inference_mode()
def start_engine(config: EngineConfig, seat: Seat, progress: Progress) -> tuple[Engine, RankInfo]:
    """Collective. Slow work comes before a barrier with its own timeout, so no collective waits for a compiler."""
    cuda, size, parts = seat.device.type == "cuda", config.group_size, config.tensor_parallel_size
    progress("fetching", 0)
    capability = None
    if cuda:
        torch.cuda.set_device(seat.device)
        major, minor = torch.cuda.get_device_capability()
        capability = 10 * major + minor
    blueprint = preflight(config, capability)
    spec, backends = blueprint.spec, blueprint.backends
    check_node(config, backends.transport.name, min(seat.node_ranks, size))
    backends.transport.load()  # a library that will not import should fail before the weights load
    placement = seat.placement
    if placement is None:
        placement = initial_placement(spec.layers, spec.routing.experts, size, config.eplb_config.num_redundant_experts)
    check_model(placement, spec.layers, spec.routing.experts)

    shard = Shard(
        placement, seat.rank, seat.device, blueprint.experts, backends.experts.load(), parts, config.deterministic
    )
    decoder = load_decoder(blueprint.weights, shard, lambda done: progress("loading", done))
    progress("compiling", 0)
    sequences = min(config.max_num_seqs, config.token_budget)
    wire = backends.wire(config, shard.experts, spec.routing.top_k, placement.shape[2])
    rehearsal = Runner(
        decoder, make_attention(blueprint, decoder, 1), backends.rehearsal(wire, size), Alone(parts), sequences
    )
    scratch = warm_up(rehearsal, backends, wire, config)
    del rehearsal
    progress("waiting for peers", 0)
    meet(seat.store, seat.rank, size, lambda: False)

    group = Group(seat.store, seat.rank, size, seat.device, config.step_timeout)
    transport = backends.connect(wire, group)
    scratch += transport.reserved_bytes
    mover = Mover(decoder.moe_layers, placement, group, config.eplb_config)
    if config.enable_eplb and size > 1:
        scratch += mover.reserve()
    pages = min(pages for (pages,) in group.share([cache_pages(blueprint, seat.device, seat.node_ranks, scratch)]))
    replica = TensorParallel(group, parts) if parts > 1 else Alone()
    runner = Runner(decoder, make_attention(blueprint, decoder, pages), transport, replica, sequences)
    runner.forward([], 1, StepPlan((1,) * size, wire.capacity))  # proves the transport, and connects it
    if cuda and not config.enforce_eager and (graph_rows := backends.graph_rows(wire, -(-sequences // parts))):
        runner.capture_graphs(graph_rows, size, wire.capacity, lambda done: progress("capturing graphs", done))
    if cuda:
        torch.cuda.synchronize()

    scheduler = make_scheduler(blueprint, pages)
    waits = not cuda or backends.transport.waits or backends.experts.waits
    grammars = Grammars(blueprint.folder, spec.vocab)
    engine = Engine(runner, scheduler, group, grammars, capacity=wire.capacity, eager_waits=waits)
    engine.chore = mover
    cache_tokens = scheduler.pool.size * PAGE_SIZE
    model = ModelInfo(spec.model_type, spec.vocab, min(blueprint.max_length, cache_tokens), spec.eos_ids)
    summary = {
        "transport": backends.transport.name,
        "dispatch_format": str(wire.format),
        "experts": backends.experts.name,
        "weight_format": str(shard.experts.weights),
        "activation_format": str(shard.experts.activations),
        "kv_cache_tokens": cache_tokens,
        "graphs": len(runner.buckets),
    }
    return engine, RankInfo(model, placement, summary)
