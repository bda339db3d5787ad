"""Runs the model on one step's chunks, eagerly or by replaying a graph."""

from bisect import insort
from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend
from moray.attention.mla import HopperMla
from moray.attention.state import StateCache
from moray.comm.tensor_parallel import TPGroup
from moray.engine.progress import Progress
from moray.engine.runner.all2all_timer import TimedTransport
from moray.engine.runner.graphs import GraphPool
from moray.engine.runner.head import LmHead, RowChoice
from moray.engine.runner.inputs import Inputs, Staged, upload
from moray.engine.runner.microbatch import halve, split
from moray.engine.sampling.draws import Draws
from moray.kernels.profiling import profile_stages
from moray.messages.plan import Buckets, StepPlan
from moray.models.decoder import Decoder, ForwardContext
from moray.moe.layer import take_turns
from moray.moe.transports.base import Transport
from moray.moe.transports.local import Local
from moray.scheduler.sequence import Chunk


class Result(NamedTuple):
    """For the chunks' rows in order, and then for the padding. A graph's lasts until the next replay."""

    hidden: Tensor
    logits: Tensor | None = None
    """Only a decode graph goes this far."""
    tokens: Tensor | None = None
    """What `Draws.draw` gave."""


Step = Callable[[], Result]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        attention: AttentionBackend,
        transport: Transport,
        tp_group: TPGroup,
        max_sequences: int,
        states: StateCache | None = None,
    ) -> None:
        self.decoder, self.attention, self.tp_group, self.transport = decoder, attention, tp_group, transport
        self.device = decoder.embedding.device
        self.draws = Draws(decoder, max_sequences + tp_group.size - 1)
        self.sampled = self.draws.sampled
        """The last step's tokens, which the next step reads without a trip to the host."""
        self.split_from: int | None = None
        """An eager step in which some rank has this many rows runs as two micro-batches."""
        self._logits = decoder.embedding.new_empty(0)  # shared by the graphs
        transports, moe_layers = [transport] * decoder.spec.num_layers, decoder.spec.moe_layers
        self._timed = None if isinstance(transport, Local) else TimedTransport(transport, self.device)
        transports[moe_layers[len(moe_layers) // 2]] = self._timed or transport
        self._transports, self._inputs = transports, Inputs(attention, tp_group, states)
        self._max_sequences, self._head = max_sequences, LmHead(decoder, tp_group)
        self._graphs: dict[tuple[int, bool], Step] = {}  # by rows, and whether it is mixed
        self.buckets = Buckets([], [])

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def all2all_seconds(self) -> float:
        """Since the start: the middle layer's, times the number of layers."""
        return self._timed.seconds() * self.decoder.spec.num_moe_layers if self._timed else 0.0

    def capture_graphs(self, buckets: Buckets, ranks: int, capacity: int, progress: Progress) -> None:
        """Collective: CUDA graphs for these numbers of rows on each of the group's `ranks`."""
        progress.begin("capturing graphs")
        pool = GraphPool()
        kinds = [(rows, False) for rows in buckets.decode] + [(rows, True) for rows in buckets.mixed]
        for index, (rows, mixed) in enumerate(reversed(kinds)):  # the largest first, so that the rest reuse its memory
            progress.advance(index / len(kinds))
            self.capture(StepPlan((rows,) * ranks, capacity, graph=True, mixed=mixed), pool.capture)

    def capture(self, plan: StepPlan, record: Callable[[Step], Step]) -> None:
        """Collective: keep a replayable step for this plan's row count."""
        staged = self._stage_graph([], plan)
        if not plan.mixed and len(self._logits) < staged.size:
            self._logits = self._logits.new_empty(staged.size, self.decoder.spec.vocab)
        if plan.mixed:
            step = partial(self._hidden, staged, plan)
        else:
            step = partial(self._decode, self._logits[: staged.size], staged, plan)
        self._graphs[plan.rows[0], plan.mixed] = record(step)
        insort(self.buckets.mixed if plan.mixed else self.buckets.decode, plan.rows[0])

    def forward(self, chunks: list[Chunk], rank: int, plan: StepPlan) -> Result:
        """Collective. Each rank of the TP group takes the plan's rows for it; only its leader has chunks."""
        if plan.graph:
            self._stage_graph(chunks, plan)
            return self._graphs[plan.rows[0], plan.mixed]()
        if self.split_from is None or max(plan.rows) < self.split_from:
            return self._hidden(self._inputs.stage(chunks, plan.rows[rank], graph=False), plan)
        halves = halve(plan)
        parts = split(chunks, halves[0].rows[rank] * self.tp_group.size)
        passes = []
        for index, (part, half) in enumerate(zip(parts, halves, strict=True)):
            staged = self._inputs.stage(part, half.rows[rank], graph=False)
            passes.append(profile_stages(f"micro-batch {index}", self._stages(staged, half)))
        return Result(torch.cat(take_turns(passes)))

    def logits(self, result: Result, rows: RowChoice) -> Tensor:
        """Of some of the step's rows. For the leader of the TP group, before `finish`."""
        if result.logits is None:
            return self._head.logits(result.hidden, rows)
        return result.logits[rows if isinstance(rows, slice) else upload(np.array(rows), self.device)]

    def finish(self, result: Result) -> None:
        """Collective in the TP group, once a step."""
        if result.logits is None and len(result.hidden):
            self._head.finish(result.hidden)

    def suits_graph(self, chunks: list[Chunk]) -> bool:
        """False if these chunks would run much slower in a mixed graph than outside it."""
        if not (self.buckets.mixed and isinstance(self.attention, HopperMla)):
            return True
        starts, ends = np.array([(chunk.start, chunk.end) for chunk in chunks], np.int32).T
        return self.attention.suits_graph(ends - starts, starts)

    def _stage_graph(self, chunks: list[Chunk], plan: StepPlan) -> Staged:
        rows = plan.rows[0] * self.tp_group.size
        if plan.mixed:  # the padding is one more sequence
            return self._inputs.stage(chunks, plan.rows[0], graph=True, room=min(rows, self._max_sequences + 1))
        return self._inputs.stage(chunks, plan.rows[0], graph=True, extra=self.draws.pack(chunks, rows))

    def _hidden(self, staged: Staged, plan: StepPlan) -> Result:
        return Result(*take_turns([self._stages(staged, plan)]))

    def _decode(self, logits: Tensor, staged: Staged, plan: StepPlan) -> Result:
        hidden = self._hidden(staged, plan).hidden
        self.decoder.logits(hidden, self.tp_group, logits)
        return Result(hidden, logits, self.draws.draw(logits, staged.extra))

    def _stages(self, staged: Staged, plan: StepPlan) -> Generator[None, None, Tensor]:
        context = ForwardContext(staged.attention, self._transports, self.tp_group)
        return self.decoder.stages(staged.rows(self.sampled), context, plan)
