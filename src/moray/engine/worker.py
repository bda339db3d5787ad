"""A rank's life outside the step loop: it loads once, and then joins and leaves groups."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from moray.comm.group import Group, find_store, meet
from moray.comm.tensor_parallel import Alone, TensorParallel
from moray.engine.engine import Engine, Hooks
from moray.engine.experts.mover import Mover
from moray.engine.experts.reassign import reseat
from moray.engine.inbox import Inbox
from moray.engine.runner.graphs import graph_buckets
from moray.engine.runner.runner import Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.setup.kv_cache import cache_pages, demand, make_attention, make_scheduler
from moray.engine.setup.memory import gpu_room, host_room
from moray.engine.setup.preflight import Blueprint, preflight
from moray.engine.setup.warmup import compile_ahead, warm_up
from moray.errors import MorayError
from moray.kernels.hopper import is_hopper
from moray.messages.groups import Holding, Seat
from moray.messages.plan import StepPlan
from moray.messages.status import ModelInfo, RankInfo
from moray.models.loader.build import Shard, load_decoder
from moray.moe.transports.base import Transport, TransportSpec

Progress = Callable[[str, float], None]
"""Takes what the rank is doing, and how much of that is done."""


class Host:
    """Owns what outlasts a group: the weights, the KV cache and the requests. One thread drives it."""

    @torch.inference_mode()
    def __init__(self, seat: Seat, device: torch.device, progress: Progress, transport: Transport | None) -> None:
        """Loads and compiles, without the help of any other rank.

        `transport` comes from `open_transport` if the group's is not reformable. The others are opened in each `join`.
        """
        self.device, self.inbox = device, Inbox()
        self.engine: Engine | None = None
        self._seat, self._progress, self._transport = seat, progress, transport
        self._group: Group | None = None
        self._mover: Mover | None = None
        self._called_off = -1
        progress("fetching", 0)
        self._blueprint = blueprint = preflight(seat.config, seat.backends, check=seat.checks)
        if is_hopper(device):
            compile_ahead(blueprint)
        self._shard = _shard(blueprint, seat, device)
        self._decoder = load_decoder(blueprint.weights, self._shard, lambda done: progress("loading", done))
        self._slot_bytes = sum(part.nbytes for moe in self._decoder.moe_layers for part in moe.experts.record(0))
        self._scratch = self._warm_up()
        gc.collect()
        gc.freeze()  # a full collection over torch's modules would stall a step

    def holding(self) -> Holding:
        """From any thread."""
        own = self._seat.config
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                free = gpu_room(own.gpu_memory_utilization / own.ranks_per_gpu, self._scratch)
        else:
            free = host_room(self._seat.node_ranks)
        return Holding(self._shard.placement, self._shard.rank, self._slot_bytes, free)

    @torch.inference_mode()
    def join(self, seat: Seat, term: int, location: str) -> RankInfo:
        """Collective. Slow work comes before a barrier, so that no collective waits for a disk or a compiler.

        `term` counts the groups that the controller has formed. If this raises PeerLost, call `leave`.
        """
        config, size = seat.config, seat.config.group_size
        store = find_store(location, config.step_timeout)
        self._take(seat)
        self._progress("waiting for peers", 0)
        meet(store, seat.rank, size, lambda: self._called_off >= term)
        self._progress("connecting", 0)
        self._group = group = Group(store, seat.rank, size, self.device, config.step_timeout)
        if self._called_off >= term:
            group.abort()
        engine, wire = self._connect(group), self._wire
        tokens, spec, backends = engine.scheduler.cache_tokens, self._blueprint.spec, self._blueprint.backends
        model = ModelInfo(spec.model_type, spec.vocab, min(self._blueprint.max_length, tokens), spec.eos_ids)
        summary = {
            "transport": backends.transport.name,
            "dispatch_format": str(wire.format),
            "experts": backends.experts.name,
            "expert_kernels": backends.expert_kernels(self._shard.placement.shape[2]),
            "attention": self._blueprint.attention_backend,
            "passed_over": dict(seat.backends.passed_over),
            "weight_format": str(self._shard.experts.weights),
            "activation_format": str(self._shard.experts.activations),
            "kv_cache_tokens": tokens,
            "graphs": sum(map(len, engine.runner.buckets)),
        }
        return RankInfo(model, self._shard.placement, summary)

    def serve(self, hooks: Hooks) -> None:
        """Until the ranks agree to stop. Raises PeerLost when the group breaks. Either way, call `leave` next."""
        assert self.engine and self._group
        self.engine.run(hooks)
        self._synchronize()
        self._group.share([0])  # no rank closes a connection on which another still expects data

    def call_off(self, term: int) -> None:
        """From any thread: a peer is lost, so make `join` or `serve` raise PeerLost."""
        self._called_off = max(self._called_off, term)
        if group := self._group:
            group.abort()
        self.inbox.post(lambda: None)

    @property
    def aborted(self) -> bool:
        """Any error may then be due to rows that never arrived."""
        return self._group is not None and self._group.aborted

    @torch.inference_mode()
    def leave(self) -> None:
        """Takes back the steps that were cut short. The requests go on from there in the next group."""
        self._progress("leaving its group", 0)
        if self._group:
            self._group.abort()
        if self._mover:
            self._shard, self._mover = replace(self._shard, placement=self._mover.state.table), None
        if self.engine:
            self.engine.detach()
        gc.collect()  # the graphs and the connections end with the last reference to them
        if self._group:
            self._group.close()
        self._group = None
        self._synchronize()
        self._progress("waiting for peers", 0)

    @property
    def _wire(self) -> TransportSpec:
        return self._blueprint.wire(self._shard.placement.shape[2])

    def _take(self, seat: Seat) -> None:
        old, wire = self._shard, self._wire
        if (seat.config, seat.backends) != (self._seat.config, self._seat.backends):
            self._blueprint = preflight(seat.config, seat.backends, check=False)
        self._seat, self._shard = seat, _shard(self._blueprint, seat, self.device)
        reseat(self._decoder, self._blueprint.weights, old, self._shard, lambda done: self._progress("loading", done))
        if self._wire != wire or old.placement.shape != self._shard.placement.shape:
            self._scratch = self._warm_up()

    def _warm_up(self) -> int:
        self._progress("compiling", 0)
        config, backends, wire = self._seat.config, self._blueprint.backends, self._wire
        attention = make_attention(self._blueprint, self.device, 1)
        transport, replica = backends.rehearsal(wire, config.group_size), Alone(config.tensor_parallel_size)
        return warm_up(Runner(self._decoder, attention, transport, replica, config.sequences), backends, wire, config)

    def _connect(self, group: Group) -> Engine:
        config, blueprint, wire, cuda = self._seat.config, self._blueprint, self._wire, self.device.type == "cuda"
        backends, parts = blueprint.backends, config.tensor_parallel_size
        transport = backends.connect(wire, group) if self._seat.backends.reformable else self._transport
        assert transport is not None
        mover = Mover(self._decoder.moe_layers, self._shard.placement, group, config.eplb_config)
        moving = mover.reserve() if config.enable_eplb and group.size > 1 else 0
        engine = self._engine_for(group, self._scratch + transport.reserved_bytes + moving)
        replica = TensorParallel(group, parts) if parts > 1 else Alone()
        runner = Runner(self._decoder, self._attention, transport, replica, config.sequences)
        if config.enable_dbo and group.size > 1:
            runner.split_from = max(config.dbo_prefill_token_threshold, 2 * wire.small_steps + 2)
        runner.forward([], group.rank, StepPlan((1,) * group.size, wire.capacity))  # proves and connects the transport
        if cuda:
            buckets = graph_buckets(config, backends, wire, self._attention)
            runner.capture_graphs(buckets, group.size, wire.capacity, partial(self._progress, "capturing graphs"))
        self._synchronize()
        group.check()
        waits = not cuda or backends.transport.waits or backends.experts.waits
        engine.attach(runner, group, mover, capacity=wire.capacity, eager_waits=waits)
        self._mover = mover
        return engine

    def _engine_for(self, group: Group, scratch: int) -> Engine:
        """Collective. A rank that has a KV cache keeps it, and the ranks of a replica have equally many pages."""
        blueprint, parts = self._blueprint, self._seat.config.tensor_parallel_size
        if self.engine is None:
            self._pages = self._cache_pages(scratch)
        mine = [self._pages, self.engine is not None, self.engine.step if self.engine else 0]
        pages, fixed, steps = zip(*group.share(mine), strict=True)
        if self.engine is None:
            first = group.rank - group.rank % parts
            self._pages = next((pages[rank] for rank in range(first, first + parts) if fixed[rank]), min(pages))
            self._attention = make_attention(blueprint, self.device, self._pages)
            grammars = Grammars(blueprint.folder, blueprint.spec.vocab)
            self.engine = Engine(make_scheduler(blueprint, self._pages), grammars, self.inbox)
        self.engine.step = max(steps)
        return self.engine

    def _cache_pages(self, scratch: int) -> int:
        blueprint, seat = self._blueprint, self._seat
        try:
            return cache_pages(blueprint, self.device, seat.node_ranks, scratch)
        except MorayError:
            # A CPU rank's share follows the free memory of the moment, some of which a survivor is about to give back.
            if not seat.committed or self.device.type == "cuda":
                raise
            return demand(blueprint).pages(blueprint.max_length) + 1

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _shard(blueprint: Blueprint, seat: Seat, device: torch.device) -> Shard:
    config, table = seat.config, blueprint.placement(seat.placement)
    make = blueprint.backends.experts.load()
    return Shard(table, seat.rank, device, blueprint.experts, make, config.tensor_parallel_size, config.deterministic)
