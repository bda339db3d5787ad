"""A rank's life outside the step loop: it joins and leaves groups, with the model that it has loaded once."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moray.comm.group import Group, find_store, meet
from moray.comm.tensor_parallel import SingleRank, TensorParallel
from moray.engine.engine import Engine, Outbox
from moray.engine.experts.donation import AskPeers, copy_piece
from moray.engine.experts.mover import HostCopy, Mover
from moray.engine.inbox import GroupAborted, Inbox
from moray.engine.progress import Progress
from moray.engine.rank_model import RankModel
from moray.engine.runner.graphs import GraphPool, StepRecorder
from moray.engine.runner.runner import Runner
from moray.engine.sampling.grammar import Grammars
from moray.engine.setup.cache_agreement import agree_cache_size
from moray.engine.setup.capture import prepare_runner
from moray.engine.setup.kv_cache import CacheSize, demand, make_scheduler
from moray.engine.setup.lazy_graphs import LazyGraphPool
from moray.engine.setup.lending import LendingCache
from moray.engine.setup.memory import STANDBY_BYTES, gpu_room, host_room
from moray.engine.speculation.drafting import Drafting
from moray.messages.groups import ExpertPiece, RankAssignment, RankInventory
from moray.messages.status import ModelInfo, RankInfo
from moray.models.decoder import Decoder
from moray.models.registry import StoredModel
from moray.moe.transports.base import Transport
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
        self._shared_memory = ExitStack()  # of its last group, in which a loss may have left a transport half open
        self._mover: Mover | None = None
        self._cache: LendingCache | None = None
        self._aborted_generation = -1
        self._group_bytes = 0  # what its last group took, and the next is likely to
        inherited = (loaded.decoder, loaded.drafting) if loaded else None
        self.model = RankModel(assignment, model, device, progress, peers, inherited)
        if loaded and loaded.cache_size:
            self._scratch, self._cache = loaded.scratch, LendingCache(self.model.resolved, device, loaded.cache_size)
        else:
            self._scratch = self.model.warm_up()
        self._measured = self.model.wire, self.model.shape
        gc.collect()
        gc.freeze()  # a full collection over torch's modules would stall a step

    @property
    def loaded(self) -> LoadedModel:
        """From any thread. It holds until the rank leaves its group."""
        size = self._cache.size if self._cache else None
        return LoadedModel(self.model.decoder, self.model.drafting, self._scratch, size)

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
        shard, from_peers = self.model.shard, self.model.experts_from_peers
        return RankInventory(shard.placement, shard.rank, self.model.slot_bytes, free - lent, lendable, from_peers)

    def give(self, piece: ExpertPiece) -> HostCopy | None:
        """Between two steps, for a new rank. None unless this one serves, and holds that expert."""
        mover = self._mover
        return copy_piece(mover.layers, mover.state.table[:, self.model.shard.rank], piece) if mover else None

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
        self._shared_memory.close()
        self._progress.begin("connecting")
        self._group = group = Group(store, assignment.rank, size, self.device, config.step_timeout)
        self._shared_memory = group.shared_memory
        if self._aborted_generation >= generation:
            group.abort()
        return self._describe(self._connect(group))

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
        if self._group and not self.model.resolved.backends.transport.reopens:
            return  # the process is about to be ended, and letting go of a graph may wait for the device, with the GIL
        self._abort()
        if self._mover:
            self.model.shard, self._mover = replace(self.model.shard, placement=self._mover.state.table), None
        if self.engine:
            self.engine.detach()
        gc.collect()  # the graphs and the connections end with the last reference to them
        if self._group:
            self._group.close()
        self._group = None
        self._synchronize()
        self._progress.begin("waiting for peers")

    @property
    def _standby_bytes(self) -> int:
        own = self._assignment
        has_one = own.config.enable_standby and not own.backends.reformable and (own.short or own.config.group_size > 1)
        return STANDBY_BYTES if has_one else 0

    def _abort(self) -> None:
        if group := self._group:
            group.abort()

    def _take(self, assignment: RankAssignment) -> None:
        """Load the experts that the new assignment adds, in room that the KV cache lends if need be."""
        model, self._assignment = self.model, assignment
        if self.engine and self._cache and assignment.lent_bytes > self._cache.lent_bytes:
            self._lend()
        model.take(assignment)
        # The survivors of a loss keep their figure: their streams are waiting, and their steps are no larger.
        if not assignment.short and self._measured != (model.wire, model.shape):
            self._scratch, self._measured = model.warm_up(), (model.wire, model.shape)

    def _lend(self) -> None:
        assert self.engine and self._cache
        self._progress.begin("resizing its KV cache")
        others = self.model.drafting.caches if self.model.drafting else []
        self._cache.lend(self._assignment.lent_bytes, self.engine.scheduler, others)

    def _connect(self, group: Group) -> Engine:
        """Collective. Opens the transport, captures the graphs, and attaches the engine to the group."""
        model, config = self.model, self._assignment.config
        backends, wire = model.resolved.backends, model.wire
        cuda, tp_size = self.device.type == "cuda", config.tensor_parallel_size
        transport = self._transport = self._open_transport(group)
        resting = torch.cuda.memory_allocated() if cuda else 0
        mover = Mover(model.moe_layers, model.shard.placement, group, config.eplb_config)
        moving = mover.reserve() if config.enable_eplb and group.size > 1 else 0
        staging = torch.cuda.memory_allocated() - resting if cuda else 0
        self._group_bytes = transport.reserved_bytes + moving + staging
        engine = self._engine_for(group, self._scratch + self._standby_bytes + transport.reserved_bytes + moving)
        assert self._cache
        self._progress.begin("connecting")
        tp_group = TensorParallel(group, tp_size) if tp_size > 1 else SingleRank()
        runner = Runner(model.decoder, self._cache.attention, transport, tp_group, config.sequences, self._cache.states)
        recorder: Callable[[], StepRecorder] = LazyGraphPool if self._assignment.committed else GraphPool
        if model.drafting:
            model.drafting.recorder = recorder
            model.drafting.connect(model.resolved, runner, group, wire)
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
        wire = replace(self.model.wire, streams_wait=self._assignment.committed)
        return self.model.resolved.backends.connect(wire, group)

    def _engine_for(self, group: Group, scratch: int) -> Engine:
        """Collective. A rank that has a KV cache and an engine keeps them."""
        resolved, drafting = self.model.resolved, self.model.drafting
        kept = self._cache.size if self._cache else None
        size = agree_cache_size(resolved, self._assignment, group, scratch, kept)
        step = max(step for (step,) in group.share([self.engine.step if self.engine else 0]))
        if self._cache is None:
            self._cache = LendingCache(resolved, self.device, size)
        if self.engine is None:
            verify = partial(resolved.model.files.verify, TOKENIZER_FILES)
            grammars = Grammars(resolved.folder, resolved.spec.vocab, verify=verify)
            make_engine = partial(drafting.make_engine, resolved) if drafting else Engine
            self.engine = make_engine(make_scheduler(resolved, *size), grammars, self.inbox)
        self._lend()
        self.engine.step = step
        return self.engine

    def _describe(self, engine: Engine) -> RankInfo:
        assert self._cache
        resolved, spec = self.model.resolved, self.model.resolved.spec
        tokens = demand(resolved).tokens(self._cache.size.pages - 1)  # a longer request waits for lent pages
        model = ModelInfo(spec.model_type, spec.vocab, min(resolved.max_length, tokens), spec.eos_ids)
        sizes = {"kv_cache_tokens": engine.scheduler.cache_tokens, "graphs": engine.runner.graph_count}
        if engine.scheduler.states:
            sizes["state_slots"] = engine.scheduler.states.pool.size
        return RankInfo(model, self.model.shard.placement, {**self.model.summary(), **sizes})

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
