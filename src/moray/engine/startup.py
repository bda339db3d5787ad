"""Bringing a rank up: load, compile, size the KV cache, join the group, capture graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moray.attention.cache import Attention, allocate_cache
from moray.attention.reference import TorchAttention
from moray.comm.group import Group, meet
from moray.comm.replica import Alone, TensorParallel
from moray.config.engine import EngineConfig
from moray.doctor.checks import check_node
from moray.engine.grammar import Grammars
from moray.engine.graphs import GraphPool, bucket_sizes
from moray.engine.loop import Engine
from moray.engine.memory import GIB, gpu_room, host_room
from moray.engine.mover import Mover
from moray.engine.preflight import Blueprint, preflight
from moray.engine.runner import Runner
from moray.engine.warmup import warm_up
from moray.eplb.placement import Placement, check_model, initial_placement
from moray.errors import MorayError
from moray.messages.plan import StepPlan
from moray.messages.requests import PAGE_SIZE
from moray.messages.status import ModelInfo, RankInfo
from moray.models.build import Shard, load_decoder
from moray.models.decoder import Decoder
from moray.scheduler.scheduler import Scheduler, pages_for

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

    shard = Shard(placement, seat.rank, seat.device, blueprint.experts, backends.experts.load(), parts)
    decoder = load_decoder(blueprint.weights, shard, lambda done: progress("loading", done))
    progress("compiling", 0)
    sequences = min(config.max_num_seqs, config.token_budget)
    wire = backends.wire(config, shard.experts, spec.routing.top_k, placement.shape[2])
    rehearsal = Runner(
        decoder, _attention(blueprint, decoder, 1), backends.rehearsal(wire, size), Alone(parts), sequences
    )
    scratch = warm_up(rehearsal, backends, wire, config)
    del rehearsal
    progress("waiting for peers", 0)
    meet(seat.store, "warm", seat.rank, size, config.startup_timeout)

    group = Group(seat.store, seat.rank, size, seat.device, config.step_timeout)
    transport = backends.connect(wire, group)
    scratch += transport.reserved_bytes
    mover = Mover(decoder.moe_layers, placement, group, config.eplb_config)
    if config.enable_eplb and size > 1:
        scratch += mover.reserve()
    pages = min(pages for (pages,) in group.share([_cache_pages(blueprint, seat, scratch)]))
    replica = TensorParallel(group, parts) if parts > 1 else Alone()
    runner = Runner(decoder, _attention(blueprint, decoder, pages), transport, replica, sequences)
    runner.forward([], 1, StepPlan((1,) * size, wire.capacity))  # proves the transport, and connects it
    if cuda and not config.enforce_eager and (graph_rows := backends.graph_rows(wire, -(-sequences // parts))):
        pool, buckets = GraphPool(), bucket_sizes(graph_rows)
        for index, rows in enumerate(reversed(buckets)):  # the largest first, so that the rest reuse its memory
            progress("capturing graphs", index / len(buckets))
            runner.capture(StepPlan((rows,) * size, wire.capacity, graph=True), pool.capture)
    if cuda:
        torch.cuda.synchronize()

    scheduler = Scheduler(pages, config.token_budget, sequences, prefix_caching=config.enable_prefix_caching)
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


def _attention(blueprint: Blueprint, decoder: Decoder, pages: int) -> Attention:
    spec, embedding = blueprint.attention, decoder.embedding
    cache = allocate_cache(spec, pages, embedding.dtype, embedding.device)
    if not cache.is_cuda:
        return TorchAttention(spec, cache)
    from moray.attention.flashinfer import FlashInferAttention, FlashInferLatentAttention

    config = blueprint.config
    step_pages = (config.max_num_seqs + config.tensor_parallel_size) * min(pages_for(blueprint.max_length), pages)
    return (FlashInferLatentAttention if spec.latent else FlashInferAttention)(spec, cache, step_pages)


def _cache_pages(blueprint: Blueprint, seat: Seat, scratch: int) -> int:
    """Including the padding page."""
    config = blueprint.config
    page_bytes = blueprint.attention.page_bytes(blueprint.experts.dtype)
    if config.kv_cache_memory_bytes:
        room, remedy = config.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
    elif seat.device.type == "cuda":
        room = gpu_room(config.gpu_memory_utilization / config.ranks_per_gpu, scratch)
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens, use more GPUs"
    else:
        room, remedy = host_room(seat.node_ranks), "free some memory"
    if not config.kv_cache_memory_bytes:  # more than every sequence at full length would never be used
        room = min(room, (config.max_num_seqs * pages_for(blueprint.max_length) + 1) * page_bytes)
    pages, needed = room // page_bytes, pages_for(config.max_model_len or PAGE_SIZE) + 1
    if pages < needed:
        raise MorayError(
            f"the KV cache has room for {max(pages - 1, 0) * PAGE_SIZE} tokens ({max(room, 0) / GIB:.2f} GiB), and "
            f"one request needs {config.max_model_len or PAGE_SIZE}: {remedy}, or lower --max-model-len"
        )
    return pages
