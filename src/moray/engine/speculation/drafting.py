"""What speculation adds to a rank's life: the draft model, its cache, and a drafter for each group that it joins."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from moray.attention.backends import build_attention
from moray.attention.cache import AttentionBackend, allocate_cache
from moray.comm.group import Group
from moray.engine.experts.reassign import reassign_experts
from moray.engine.inbox import Inbox
from moray.engine.progress import Progress
from moray.engine.runner.graphs import GraphPool, StepRecorder, graph_buckets
from moray.engine.runner.runner import Runner
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.runner.uploads import Uploader
from moray.engine.sampling.grammar import Grammars
from moray.engine.setup.capture import step_planner
from moray.engine.setup.drafts import backlog_bytes, draft_attention, draft_rows, draft_table, step_drafts
from moray.engine.setup.kv_cache import cache_dtype
from moray.engine.setup.memory import MARGIN
from moray.engine.setup.preflight import ResolvedConfig
from moray.engine.setup.warmup import RunOnce, warm_up_experts, warm_up_rows
from moray.engine.speculation.engine import SpeculativeEngine
from moray.engine.speculation.model_drafter import ModelDrafter
from moray.engine.speculation.ngram import NgramDrafter
from moray.engine.speculation.passes import DraftRunner
from moray.engine.speculation.verifier import Verifier
from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder
from moray.models.drafters.mtp import StoredMtp
from moray.models.loader.build import Shard
from moray.moe.layer import MoeLayer
from moray.moe.transports.base import TransportSpec
from moray.scheduler.pages import pages_for
from moray.scheduler.scheduler import Scheduler


class Drafting:
    """Each method takes the rank's present `resolved`, which changes with the size of its group."""

    def __init__(self, resolved: ResolvedConfig, target: Decoder, shard: Shard) -> None:
        stored, rows = resolved.drafter, draft_rows(resolved.config)
        self._model = stored and stored.load(target, resolved.weights, shard, rows)
        self.target = self._model.tap(target) if self._model else target
        """The decoder that the rank must run."""
        self._device = shard.device
        self.recorder: Callable[[], StepRecorder] = GraphPool
        """Makes the pool of its graphs."""

    def __getstate__(self) -> dict[str, Any]:
        """What a standby process inherits: the weights, and nothing that `make_engine` has made."""
        return {name: vars(self)[name] for name in ("_model", "target", "_device", "recorder")}

    @property
    def caches(self) -> list[AttentionBackend]:
        """Once it has made an engine: those that share the target's page numbers."""
        return [self._attention] if self._model else []

    @property
    def moe_layers(self) -> list[MoeLayer]:
        """They follow the target's in a placement."""
        return self._model.moe_layers if self._model else []

    def reassign(self, resolved: ResolvedConfig, old: Shard, new: Shard, progress: Progress) -> None:
        if self._model and isinstance(stored := resolved.drafter, StoredMtp):
            weights = stored.weights(resolved.weights)
            reassign_experts(self._model, weights, stored.shard(old), stored.shard(new), progress)

    def warm_up(self, resolved: ResolvedConfig, runner: Runner, wire: TransportSpec) -> int:
        """The bytes that it needs besides the target's. `runner` is that of the target's warm-up."""
        if self._device.type == "cpu":
            return 0
        config = resolved.config
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        runner.widen(step_drafts(config))
        verifier = Verifier(runner)
        verifier.capture_graphs(RunOnce())
        Uploader(self._device, runner.draws.accepted).send(np.zeros(1, np.int32), np.zeros((1, 3), np.int32))
        if short := [shape for shape in _planner(resolved, wire, runner.attention).all_shapes() if shape.mixed]:
            runner.capture_graphs(RunOnce(), lambda done: None, [min(short)])  # a few drafts have kernels of their own
        verifying = torch.cuda.max_memory_allocated() - resting
        del verifier
        if not (model := self._model):
            return int(verifying * MARGIN)
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        attention = self._make_attention(resolved, 1)
        passes = DraftRunner(model, attention, runner, 0)
        warm_up_experts(model, resolved.backends, wire, config)
        for rows in warm_up_rows(config):
            passes.follow([], 0, StepPlan((rows,), wire.capacity))
            passes.warm_up_draw(min(rows, config.sequences))
        eager = torch.cuda.max_memory_allocated() - resting
        torch.cuda.reset_peak_memory_stats()
        passes.capture_graphs(_planner(resolved, wire, attention), RunOnce)  # they have a pool of their own
        graphs = torch.cuda.max_memory_allocated() - resting
        for layer in model.moe_layers:
            layer.router.load.zero_()
        return int((verifying + eager + graphs) * MARGIN) + backlog_bytes(model)

    def make_engine(
        self, resolved: ResolvedConfig, scheduler: Scheduler, grammars: Grammars, inbox: Inbox
    ) -> SpeculativeEngine:
        """With the draft model's cache, which lasts as long."""
        config = resolved.config
        if self._model:
            self._attention = self._make_attention(resolved, scheduler.pool.size + 1)
        self._engine = SpeculativeEngine(scheduler, grammars, inbox, config.speculative_config, step_drafts(config))
        return self._engine

    def connect(self, resolved: ResolvedConfig, runner: Runner, group: Group, wire: TransportSpec) -> None:
        """Collective, and before the target's graphs are captured."""
        config, engine = resolved.config, self._engine
        runner.widen(step_drafts(config))
        engine.verifier = Verifier(runner)
        if _planner(resolved, wire, runner.attention).all_shapes():
            engine.verifier.capture_graphs(self.recorder())
        if not self._model:
            engine.drafter = NgramDrafter(config.speculative_config.lookup_sizes)
            return
        passes = DraftRunner(self._model, self._attention, runner, draft_table(resolved.spec))
        passes.follow([], group.rank, StepPlan((1,) * group.size, wire.capacity))  # no graph may connect a transport
        passes.capture_graphs(_planner(resolved, wire, self._attention), self.recorder)
        engine.drafter = ModelDrafter(passes, group.rank, group.size)

    def _make_attention(self, resolved: ResolvedConfig, pages: int) -> AttentionBackend:
        """The cache is cleared, since a page can reach the prefix cache before the draft model has filled it."""
        assert self._model
        config, mla = resolved.config, self._model.spec.latent
        spec = self._model.spec.attention.shard(config.tensor_parallel_size)
        cache = allocate_cache(spec, pages, cache_dtype(resolved), self._device)
        cache.view(torch.uint8).zero_()
        sequences = config.max_num_seqs + config.tensor_parallel_size
        return build_attention(
            draft_attention(resolved.attention_backend, spec),
            spec,
            cache,
            sequences * min(pages_for(resolved.max_length), pages),
            resolved.experts.dtype,
            deterministic=config.deterministic,
            mla_head_dims=(mla.qk_nope_head_dim, mla.v_head_dim) if mla else (0, 0),
            max_length=resolved.max_length,
        )


def _planner(resolved: ResolvedConfig, wire: TransportSpec, attention: AttentionBackend) -> StepPlanner:
    config, backends = resolved.config, resolved.backends
    return step_planner(config, backends, wire, graph_buckets(config, backends, attention))
