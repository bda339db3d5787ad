"""A rank's life outside the step loop: it loads once, and then joins and leaves groups."""

import gc
from dataclasses import replace
from functools import partial

import torch

from moray.comm.group import Group, find_store, meet
from moray.comm.tensor_parallel import SingleRank, TensorParallel
from moray.engine.engine import Engine, Outbox
from moray.engine.experts.mover import Mover
from moray.engine.experts.reassign import reassign_experts
from moray.engine.inbox import GroupAborted, Inbox
from moray.engine.progress import Progress
from moray.engine.runner.runner import Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.setup.capture import prepare_runner
from moray.engine.setup.kv_cache import (
    CacheSize,
    cache_size,
    make_attention,
    make_scheduler,
    make_states,
    smallest_cache,
)
from moray.engine.setup.memory import gpu_room, host_room
from moray.engine.setup.preflight import ResolvedConfig, preflight
from moray.engine.setup.warmup import compile_ahead, warm_up
from moray.engine.speculation.drafting import Drafting
from moray.errors import MorayError
from moray.kernels.hopper import is_hopper
from moray.messages.groups import RankAssignment, RankInventory
from moray.messages.status import ModelInfo, RankInfo
from moray.models.loader.build import Shard, load_decoder
from moray.models.registry import StoredModel
from moray.moe.layer import MoeLayer
from moray.moe.transports.base import Transport, TransportSpec
from moray.tokenizer_files import TOKENIZER_FILES


class Worker:
    """Owns what outlasts a group: the weights, the KV cache and the requests. One thread drives it."""

    @torch.inference_mode()
    def __init__(
        self,
        assignment: RankAssignment,
        model: StoredModel,
        device: torch.device,
        progress: Progress,
        transport: Transport | None,
    ) -> None:
        """Loads and compiles, without the help of any other rank.

        `transport` comes from `open_transport` if the group's is not reformable. The others are opened in each `join`.
        """
        self.device, self.inbox = device, Inbox()
        self.engine: Engine | None = None
        self._assignment, self._progress, self._transport = assignment, progress, transport
        self._group: Group | None = None
        self._mover: Mover | None = None
        self._aborted_generation = -1
        progress.begin("fetching")
        self._resolved = resolved = preflight(assignment.config, assignment.backends, model, check=assignment.checks)
        if is_hopper(device):
            compile_ahead(resolved)
        self._shard = _shard(resolved, assignment, device)
        progress.begin("loading")
        self._decoder = load_decoder(resolved.weights, self._shard, progress.advance)
        self._drafting: Drafting | None = None
        if resolved.config.speculative_config.method:
            self._drafting = Drafting(resolved, self._decoder, self._shard)
            self._decoder = self._drafting.target
        self._slot_bytes = sum(part.nbytes for moe in self._moe_layers for part in moe.experts.record(0))
        self._scratch = self._warm_up()
        gc.collect()
        gc.freeze()  # a full collection over torch's modules would stall a step

    def inventory(self) -> RankInventory:
        """From any thread."""
        own = self._assignment.config
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                free = gpu_room(own.gpu_memory_utilization / own.ranks_per_gpu, self._scratch)
        else:
            free = host_room(self._assignment.node_ranks)
        return RankInventory(self._shard.placement, self._shard.rank, self._slot_bytes, free)

    @torch.inference_mode()
    def join(self, assignment: RankAssignment, generation: int, location: str) -> RankInfo:
        """Collective. Slow work comes before a barrier, so that no collective waits for a disk or a compiler.

        `generation` numbers the groups that the controller has formed. If this raises PeerLost, call `leave`.
        """
        config, size = assignment.config, assignment.config.group_size
        store = find_store(location, config.step_timeout)
        self._take(assignment)
        self._progress.begin("waiting for peers")
        meet(store, assignment.rank, size, lambda: self._aborted_generation >= generation)
        self._progress.begin("connecting")
        self._group = group = Group(store, assignment.rank, size, self.device, config.step_timeout)
        if self._aborted_generation >= generation:
            group.abort()
        engine, wire = self._connect(group), self._wire
        tokens, spec, backends = engine.scheduler.cache_tokens, self._resolved.spec, self._resolved.backends
        model = ModelInfo(spec.model_type, spec.vocab, min(self._resolved.max_length, tokens), spec.eos_ids)
        summary = {
            "transport": backends.transport.name,
            "dispatch_format": str(wire.format),
            "experts": backends.experts.name,
            "expert_kernels": backends.expert_kernels(self._shard.placement.shape[2]),
            "attention": self._resolved.attention_backend,
            "passed_over": dict(assignment.backends.passed_over),
            "weight_format": str(self._shard.experts.weights),
            "activation_format": str(self._shard.experts.activations),
            "kv_cache_tokens": tokens,
            "graphs": engine.runner.graph_count,
        }
        if engine.scheduler.states:
            summary["state_slots"] = engine.scheduler.states.pool.size
        return RankInfo(model, self._shard.placement, summary)

    def serve(self, outbox: Outbox) -> None:
        """Until the ranks agree to stop. Raises PeerLost when the group breaks. Either way, call `leave` next."""
        assert self.engine and self._group
        self.engine.run(outbox)
        self._synchronize()
        self._group.share([0])  # no rank closes a connection on which another still expects data

    def abort_group(self, generation: int) -> None:
        """From any thread: a peer is lost, so make `join` or `serve` raise PeerLost."""
        self._aborted_generation = max(self._aborted_generation, generation)
        if group := self._group:
            group.abort()
        self.inbox.post(GroupAborted())

    @property
    def aborted(self) -> bool:
        """Any error may then be due to rows that never arrived."""
        return self._group is not None and self._group.aborted

    @torch.inference_mode()
    def leave(self) -> None:
        """Takes back the steps that were cut short. The requests go on from there in the next group."""
        self._progress.begin("leaving its group")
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
        self._progress.begin("waiting for peers")

    @property
    def _moe_layers(self) -> list[MoeLayer]:
        return self._decoder.moe_layers + (self._drafting.moe_layers if self._drafting else [])

    @property
    def _wire(self) -> TransportSpec:
        return self._resolved.wire(self._shard.placement.shape[2])

    def _take(self, assignment: RankAssignment) -> None:
        """Load the experts that the new assignment adds, and warm up again if shapes have changed."""
        old, wire = self._shard, self._wire
        if (assignment.config, assignment.backends) != (self._assignment.config, self._assignment.backends):
            self._resolved = preflight(assignment.config, assignment.backends, self._resolved.model, check=False)
        self._assignment, self._shard = assignment, _shard(self._resolved, assignment, self.device)
        reassign_experts(self._decoder, self._resolved.weights, old, self._shard, self._progress)
        if self._drafting:
            self._drafting.reassign(self._resolved, old, self._shard, self._progress)
        if self._wire != wire or old.placement.shape != self._shard.placement.shape:
            self._scratch = self._warm_up()

    def _warm_up(self) -> int:
        self._progress.begin("compiling")
        config, backends, wire = self._assignment.config, self._resolved.backends, self._wire
        attention = make_attention(self._resolved, self.device, 1)
        transport, tp_group = backends.dummy_transport(wire, config.group_size), SingleRank(config.tensor_parallel_size)
        states = make_states(self._resolved, self.device, 1)
        runner = Runner(self._decoder, attention, transport, tp_group, config.sequences, states)
        scratch = warm_up(runner, backends, wire, config)
        return scratch + (self._drafting.warm_up(self._resolved, runner, wire) if self._drafting else 0)

    def _connect(self, group: Group) -> Engine:
        """Collective. Opens the transport, captures the graphs, and attaches the engine to the group."""
        config, backends, wire = self._assignment.config, self._resolved.backends, self._wire
        cuda, tp_size = self.device.type == "cuda", config.tensor_parallel_size
        transport = backends.connect(wire, group) if self._assignment.backends.reformable else self._transport
        assert transport is not None
        mover = Mover(self._moe_layers, self._shard.placement, group, config.eplb_config)
        moving = mover.reserve() if config.enable_eplb and group.size > 1 else 0
        engine = self._engine_for(group, self._scratch + transport.reserved_bytes + moving)
        tp_group = TensorParallel(group, tp_size) if tp_size > 1 else SingleRank()
        runner = Runner(self._decoder, self._attention, transport, tp_group, config.sequences, self._states)
        if self._drafting:
            self._drafting.connect(self._resolved, runner, group, wire)
        prepare_runner(runner, group, config, backends, wire, self._progress)
        self._synchronize()
        group.check()
        waits = not cuda or backends.transport.waits or backends.experts.waits
        engine.attach(runner, group, mover, eager_waits=waits)
        self._mover = mover
        return engine

    def _engine_for(self, group: Group, scratch: int) -> Engine:
        """Collective. A rank that has a KV cache keeps it, and the ranks of a TP group have caches of one size."""
        resolved, tp_size = self._resolved, self._assignment.config.tensor_parallel_size
        if self.engine is None:
            self._cache_size = self._size_cache(scratch)
        mine = [*self._cache_size, self.engine is not None, self.engine.step if self.engine else 0]
        pages, slots, has_cache, steps = zip(*group.share(mine), strict=True)
        if self.engine is None:
            first = group.rank - group.rank % tp_size
            kept = [CacheSize(pages[rank], slots[rank]) for rank in range(first, first + tp_size) if has_cache[rank]]
            self._cache_size = size = kept[0] if kept else CacheSize(min(pages), min(slots))
            self._attention = make_attention(resolved, self.device, size.pages)
            self._states = make_states(resolved, self.device, size.state_slots)
            verify = partial(resolved.model.files.verify, TOKENIZER_FILES)
            grammars = Grammars(resolved.folder, resolved.spec.vocab, verify=verify)
            make_engine = partial(self._drafting.make_engine, resolved) if self._drafting else Engine
            self.engine = make_engine(make_scheduler(resolved, *size), grammars, self.inbox)
        self.engine.step = max(steps)
        return self.engine

    def _size_cache(self, scratch: int) -> CacheSize:
        resolved, assignment = self._resolved, self._assignment
        try:
            return cache_size(resolved, self.device, assignment.node_ranks, scratch)
        except MorayError:
            # A CPU rank's share follows the free memory of the moment, some of which a survivor is about to give back.
            if not assignment.committed or self.device.type == "cuda":
                raise
            return smallest_cache(resolved, resolved.max_length)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _shard(resolved: ResolvedConfig, assignment: RankAssignment, device: torch.device) -> Shard:
    config, table = assignment.config, resolved.placement(assignment.placement)
    make = resolved.backends.experts.load()
    return Shard(
        table, assignment.rank, device, resolved.experts, make, config.tensor_parallel_size, config.deterministic
    )
