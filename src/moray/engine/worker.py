"""A rank's life outside the step loop: it loads once, and then joins and leaves groups."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moray.comm.group import Group, find_store, meet
from moray.comm.tensor_parallel import SingleRank, TensorParallel
from moray.engine.engine import Engine, Outbox
from moray.engine.experts.donation import AskPeers, copy_piece, take_from_peers
from moray.engine.experts.mover import HostCopy, Mover
from moray.engine.experts.reassign import reassign_experts, routed_placement
from moray.engine.inbox import GroupAborted, Inbox
from moray.engine.progress import Progress
from moray.engine.runner.graphs import GraphPool, StepRecorder
from moray.engine.runner.runner import Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.setup.capture import prepare_runner
from moray.engine.setup.kv_cache import (
    CacheSize,
    cache_size,
    demand,
    make_attention,
    make_scheduler,
    make_states,
    replacement_cache_size,
)
from moray.engine.setup.lazy_graphs import LazyGraphPool
from moray.engine.setup.lending import LendingCache
from moray.engine.setup.memory import STANDBY_BYTES, gpu_room, host_room
from moray.engine.setup.preflight import ResolvedConfig, preflight
from moray.engine.setup.warmup import compile_ahead, warm_up
from moray.engine.speculation.drafting import Drafting
from moray.kernels.hopper import is_hopper
from moray.messages.groups import ExpertPiece, RankAssignment, RankInventory
from moray.messages.status import ModelInfo, RankInfo
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard, load_decoder
from moray.models.registry import StoredModel
from moray.moe.backends import for_present_ranks
from moray.moe.layer import MoeLayer
from moray.moe.transports.base import Transport, TransportSpec
from moray.tokenizer_files import TOKENIZER_FILES


class LoadedModel(NamedTuple):
    """What a worker in another process needs to go on in this one's place."""

    decoder: Decoder
    drafting: Drafting | None
    scratch: int
    cache_size: CacheSize | None
    """Without one, the standby sizes its own cache, and measures its own scratch memory."""


class Worker:
    """Owns what outlasts a group: the weights, the KV cache and the requests. One thread drives it."""

    @torch.inference_mode()
    def __init__(
        self,
        assignment: RankAssignment,
        model: StoredModel,
        device: torch.device,
        progress: Progress,
        transport: Transport | None = None,
        *,
        peers: AskPeers | None = None,
        loaded: LoadedModel | None = None,
    ) -> None:
        """Loads and compiles, with no collective. Its experts come from `peers` as far as those give them.

        `transport` is from `open_transport`, for its first group. Given a `loaded` model, it reads no weight.
        """
        self.device, self.inbox = device, Inbox()
        self.engine: Engine | None = None
        self._assignment, self._progress, self._unused_transport = assignment, progress, transport
        self._group: Group | None = None
        self._transport: Transport | None = None
        self._mover: Mover | None = None
        self._cache: LendingCache | None = None
        self._aborted_generation, self._from_peers = -1, 0
        self._group_bytes = 0  # what its last group took, and the next is likely to
        progress.begin("fetching")
        self._resolve(assignment, model, check=assignment.checks)
        if is_hopper(device):
            compile_ahead(self._resolved)
        self._shard = _shard(self._resolved, assignment, device)
        progress.begin("loading")
        if loaded:
            self._decoder, self._drafting = loaded.decoder, loaded.drafting
            self._shard = replace(self._shard, placement=routed_placement(self._moe_layers, *self._shape))
        else:
            self._load(peers)
        self._slot_bytes = sum(part.nbytes for moe in self._moe_layers for part in moe.experts.record(0))
        if loaded and loaded.cache_size:
            self._scratch, self._cache = loaded.scratch, LendingCache(self._resolved, device, loaded.cache_size)
        else:
            self._scratch = self._warm_up()
        self._measured = self._wire, self._shape
        gc.collect()
        gc.freeze()  # a full collection over torch's modules would stall a step

    @property
    def loaded(self) -> LoadedModel:
        """From any thread. It holds until the rank leaves its group."""
        return LoadedModel(self._decoder, self._drafting, self._scratch, self._cache.size if self._cache else None)

    def inventory(self) -> RankInventory:
        """From any thread."""
        own, cache = self._assignment.config, self._cache
        if self.device.type == "cuda":
            with self._on_device():
                share = own.gpu_memory_utilization / own.ranks_per_gpu
                needed = self._scratch + self._standby_bytes + self._group_bytes
                if cache and not self.engine:  # the engine makes the draft model's cache
                    needed += cache.draft_bytes
                free = gpu_room(share, needed, cache.nbytes if cache else 0)
        else:
            free = host_room(self._assignment.node_ranks)
        lent, lendable = (cache.lent_bytes, cache.lendable_bytes) if cache else (0, 0)
        shard = self._shard
        return RankInventory(shard.placement, shard.rank, self._slot_bytes, free - lent, lendable, self._from_peers)

    def warm_up_loading(self) -> None:
        """Overwrites a slot, to load the kernels that pack an expert."""
        weights = self._resolved.weights
        self._moe_layers[0].experts.load(0, weights.expert(0, 0))
        weights.source.release()

    def give(self, piece: ExpertPiece) -> HostCopy | None:
        """Between two steps, for a new rank. None unless this one serves, and holds that expert."""
        mover = self._mover
        return copy_piece(mover.layers, mover.state.table[:, self._shard.rank], piece) if mover else None

    def fetch(self, given: HostCopy) -> NDArray[np.uint8]:
        """From another thread."""
        with self._on_device():
            return np.array(given.wait().numpy())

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
        if self._transport:
            self._transport.close()
            self._transport = None
        self._progress.begin("connecting")
        self._group = group = Group(store, assignment.rank, size, self.device, config.step_timeout)
        if self._aborted_generation >= generation:
            group.abort()
        engine, wire = self._connect(group), self._wire
        assert self._cache
        spec, backends = self._resolved.spec, self._resolved.backends
        tokens = demand(self._resolved).tokens(self._cache.size.pages - 1)  # a longer request waits for lent pages
        model = ModelInfo(spec.model_type, spec.vocab, min(self._resolved.max_length, tokens), spec.eos_ids)
        summary = {
            "transport": backends.transport.name,
            "dispatch_format": str(wire.format),
            "experts": backends.experts.name,
            "expert_kernels": backends.expert_kernels(self._shard.placement.shape[2]),
            "attention": self._resolved.attention_backend,
            "passed_over": {**assignment.backends.passed_over, **self._passed_over},
            "weight_format": str(self._shard.experts.weights),
            "activation_format": str(self._shard.experts.activations),
            "kv_cache_tokens": engine.scheduler.cache_tokens,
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
        self._abort()
        self.inbox.post(GroupAborted())

    @property
    def aborted(self) -> bool:
        """Any error may then be due to rows that never arrived."""
        return self._group is not None and self._group.aborted

    @torch.inference_mode()
    def leave(self) -> None:
        """Takes back the steps that were cut short. The requests go on from there in the next group."""
        self._progress.begin("leaving its group")
        if self._group and not self._resolved.backends.transport.reopens:
            return  # the process is about to be ended, and letting go of a graph may wait for the device, with the GIL
        self._abort()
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
    def _shape(self) -> tuple[int, int]:
        """The group's ranks, and the slots of each."""
        _, ranks, slots = self._shard.placement.shape
        return ranks, slots

    @property
    def _wire(self) -> TransportSpec:
        return self._resolved.wire(self._shard.placement.shape[2])

    @property
    def _standby_bytes(self) -> int:
        own = self._assignment
        has_one = own.config.enable_standby and not own.backends.reformable and (own.short or own.config.group_size > 1)
        return STANDBY_BYTES if has_one else 0

    def _abort(self) -> None:
        if group := self._group:
            group.abort()

    def _resolve(self, assignment: RankAssignment, model: StoredModel, *, check: bool) -> None:
        resolved = preflight(assignment.config, assignment.backends, model, check=check)
        present = for_present_ranks(resolved.backends, assignment.config, assignment.hardware, short=assignment.short)
        self._resolved, self._passed_over = replace(resolved, backends=present[0]), present[1]

    def _load(self, peers: AskPeers | None) -> None:
        resolved, shard = self._resolved, self._shard
        if peers:  # its slots begin empty
            shard = replace(shard, placement=shard.placement.copy())
            shard.placement[:, shard.rank] = -1
        self._decoder = load_decoder(resolved.weights, shard, self._progress.advance)
        self._drafting = None
        if resolved.config.speculative_config.method:
            self._drafting = Drafting(resolved, self._decoder, shard)
            self._decoder = self._drafting.target
        if peers:
            filled = take_from_peers(self._moe_layers, self._shard.placement, shard.rank, peers, self._progress.advance)
            self._from_peers = int((filled[:, shard.rank] >= 0).sum())
            self._reassign(replace(shard, placement=filled))

    def _take(self, assignment: RankAssignment) -> None:
        """Load the experts that the new assignment adds, in room that the KV cache lends if need be."""
        self._resolve(assignment, self._resolved.model, check=False)
        old, self._assignment = self._shard, assignment
        self._shard = _shard(self._resolved, assignment, self.device)
        if self.engine and self._cache and assignment.lent_bytes > self._cache.lent_bytes:
            self._lend()
        self._reassign(old)
        self._resolved.backends.transport.load()  # an import may take longer than a collective waits
        # The survivors of a loss keep their figure: their streams are waiting, and their steps are no larger.
        if not assignment.short and self._measured != (self._wire, self._shape):
            self._scratch, self._measured = self._warm_up(), (self._wire, self._shape)

    def _reassign(self, old: Shard) -> None:
        reassign_experts(self._decoder, self._resolved.weights, old, self._shard, self._progress)
        if self._drafting:
            self._drafting.reassign(self._resolved, old, self._shard, self._progress)

    def _lend(self) -> None:
        assert self.engine and self._cache
        self._progress.begin("resizing its KV cache")
        others = self._drafting.caches if self._drafting else []
        self._cache.lend(self._assignment.lent_bytes, self.engine.scheduler, others)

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
        transport = self._transport = self._open_transport(group)
        resting = torch.cuda.memory_allocated() if cuda else 0
        mover = Mover(self._moe_layers, self._shard.placement, group, config.eplb_config)
        moving = mover.reserve() if config.enable_eplb and group.size > 1 else 0
        staging = torch.cuda.memory_allocated() - resting if cuda else 0
        self._group_bytes = transport.reserved_bytes + moving + staging
        engine = self._engine_for(group, self._scratch + self._standby_bytes + transport.reserved_bytes + moving)
        assert self._cache
        self._progress.begin("connecting")
        tp_group = TensorParallel(group, tp_size) if tp_size > 1 else SingleRank()
        runner = Runner(self._decoder, self._cache.attention, transport, tp_group, config.sequences, self._cache.states)
        recorder: Callable[[], StepRecorder] = LazyGraphPool if self._assignment.committed else GraphPool
        if self._drafting:
            self._drafting.recorder = recorder
            self._drafting.connect(self._resolved, runner, group, wire)
        prepare_runner(runner, group, config, backends, wire, self._progress, recorder)
        self._synchronize()
        group.check()
        transport.check()
        waits = not cuda or backends.transport.waits or backends.experts.waits
        engine.attach(runner, group, mover, eager_waits=waits)
        self._mover = mover
        return engine

    def _open_transport(self, group: Group) -> Transport:
        """Collective. The one that the ranks opened before they loaded serves if they are all still there."""
        unused, self._unused_transport = self._unused_transport, None
        if all(has for (has,) in group.share([unused is not None and not self._assignment.short])):
            assert unused
            group.on_abort(unused.abort)
            return unused
        return self._resolved.backends.connect(replace(self._wire, streams_wait=self._assignment.committed), group)

    def _engine_for(self, group: Group, scratch: int) -> Engine:
        """Collective. A rank that has a KV cache keeps it, and the ranks of a TP group have caches of one size."""
        resolved, tp_size, cache = self._resolved, self._assignment.config.tensor_parallel_size, self._cache
        size = cache.size if cache else self._size_cache(scratch)
        mine = [*size, cache is not None, self.engine.step if self.engine else 0]
        pages, slots, has_cache, steps = zip(*group.share(mine), strict=True)
        if cache is None:
            first = group.rank - group.rank % tp_size
            kept = [CacheSize(pages[rank], slots[rank]) for rank in range(first, first + tp_size) if has_cache[rank]]
            size = kept[0] if kept else CacheSize(min(pages), min(slots))
            self._cache = LendingCache(resolved, self.device, size)
        if self.engine is None:
            verify = partial(resolved.model.files.verify, TOKENIZER_FILES)
            grammars = Grammars(resolved.folder, resolved.spec.vocab, verify=verify)
            make_engine = partial(self._drafting.make_engine, resolved) if self._drafting else Engine
            self.engine = make_engine(make_scheduler(resolved, *size), grammars, self.inbox)
        self._lend()
        self.engine.step = max(steps)
        return self.engine

    def _size_cache(self, scratch: int) -> CacheSize:
        assignment = self._assignment
        size = replacement_cache_size if assignment.committed else cache_size
        return size(self._resolved, self.device, assignment.node_ranks, scratch, assignment.lent_bytes)

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _shard(resolved: ResolvedConfig, assignment: RankAssignment, device: torch.device) -> Shard:
    config, table = assignment.config, resolved.placement(assignment.placement)
    make = resolved.backends.experts.load()
    return Shard(
        table, assignment.rank, device, resolved.experts, make, config.tensor_parallel_size, config.deterministic
    )
