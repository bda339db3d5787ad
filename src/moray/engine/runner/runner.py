"""Runs the model on one step's chunks, eagerly or by replaying graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend
from moray.attention.mla import HopperMla
from moray.attention.state import StateCache
from moray.comm.tensor_parallel import TPGroup
from moray.engine.runner.all2all_timer import TimedTransport
from moray.engine.runner.graphs import StepRecorder
from moray.engine.runner.head import LmHead, RowChoice
from moray.engine.runner.inputs import Extra, Inputs, Staged
from moray.engine.runner.lags import NO_LAGS, Lags, RowLags
from moray.engine.runner.microbatch import split
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.runner.stretches import HostLane
from moray.engine.runner.uploads import upload
from moray.engine.sampling.draws import Draws
from moray.kernels.profiling import profile_stages
from moray.messages.plan import GraphShape, StepPlan
from moray.models.decoder import Decoder, ForwardContext
from moray.moe.layer import Stages, take_turns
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
    planner: StepPlanner
    """Set once the rank is in a group."""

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
        self._logits = decoder.embedding.new_empty(0)  # shared by the graphs
        transports, moe_layers = [transport] * decoder.spec.num_layers, decoder.spec.moe_layers
        self._timed = None if isinstance(transport, Local) else TimedTransport(transport, self.device)
        transports[moe_layers[len(moe_layers) // 2]] = self._timed or transport
        self._transports = transports
        self._states = states
        self._inputs = [Inputs(attention, tp_group, states) for _ in range(2)]  # one for each micro-batch
        self._lanes: list[HostLane] = []  # likewise
        self._max_sequences, self._head = max_sequences, LmHead(decoder, tp_group)
        self._graphs: dict[GraphShape, Step] = {}

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def widen(self, step_drafts: int) -> None:
        """Makes room for steps with so many drafts. No graph may have been captured yet."""
        self.draws.widen(step_drafts)
        self.sampled = self.draws.sampled
        self._inputs = [Inputs(self.attention, self.tp_group, self._states, self.draws.accepted) for _ in range(2)]

    def all2all_seconds(self) -> float:
        """Since the start: the middle layer's, times the number of layers."""
        return self._timed.seconds() * self.decoder.spec.num_moe_layers if self._timed else 0.0

    def capture_graphs(
        self, recorder: StepRecorder, advance: Callable[[float], None], shapes: list[GraphShape]
    ) -> None:
        """Collective: keep a replayable step for each of these shapes of the planner."""
        tp_size = self.tp_group.size
        self._logits = self._logits.new_empty(self.planner.buckets.decode[-1] * tp_size, self.decoder.spec.vocab)
        if stretched := [shape for shape in shapes if not shape.reach]:
            split_rows = max((shape.rows for shape in stretched if shape.split), default=0)
            sizes = max(shape.rows for shape in stretched), split_rows
            self._lanes = [HostLane(self.decoder, rows, recorder.on_host) for rows in sizes]
        for index, shape in enumerate(shapes):
            advance(index / len(shapes))
            staged, plan = self._stage_graph([], shape), self.planner.capture_plan(shape)
            lanes: list[Sequence[Transport]] = [self._transports] * 2
            if not shape.reach:
                lanes = [[lane.detour(transport) for transport in self._transports] for lane in self._lanes]
            step = partial(self._hidden if shape.mixed else self._decode, staged, plan, lanes)
            self._graphs[shape] = recorder.capture(step)

    def forward(self, chunks: list[Chunk], rank: int, plan: StepPlan, lags: Lags = NO_LAGS) -> Result:
        """Collective. Each rank of the TP group takes its share of the rows; only its leader has chunks."""
        parts = plan.halves or (plan,)
        if not plan.shapes:
            rows = [part.rows[rank] for part in parts]
            staged = [
                self._inputs[0].stage(some, count, graph=False, lags=lags)
                for some, count in zip(self._deal(chunks, rows), rows, strict=True)
            ]
            return self._hidden(staged, plan, [self._transports] * 2)
        self._stage_graph(chunks, plan.shapes[rank], lags)
        if plan.graph:
            self.transport.before_replay()
        else:
            for lane, part in zip(self._lanes, parts, strict=False):
                lane.begin(part, rank)
        return self._graphs[plan.shapes[rank]]()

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
        if not (self.planner.buckets.mixed and isinstance(self.attention, HopperMla)):
            return True
        starts, ends = np.array([(chunk.start, chunk.end) for chunk in chunks], np.int32).T
        return self.attention.suits_graph(ends - starts, starts)

    def _deal(self, chunks: list[Chunk], rows: list[int]) -> Sequence[list[Chunk]]:
        """To one batch, or to two, of so many rows on each rank."""
        return [chunks] if len(rows) == 1 else split(chunks, rows[0] * self.tp_group.size)

    def _stage_graph(self, chunks: list[Chunk], shape: GraphShape, lags: Lags = NO_LAGS) -> list[Staged]:
        tokens = shape.rows * self.tp_group.size
        if shape.mixed:  # the padding is one more sequence
            room = min(tokens, self._max_sequences + 1)
            return [self._inputs[0].stage(chunks, shape.rows, graph=True, room=room, lags=lags)]
        extra = Extra(self.draws.pack(chunks, tokens))
        if lagging := RowLags.of(chunks, tokens, lags):
            extra = extra._replace(choices=lagging.choices([(0, self.draws.shifts(extra.words, lagging.moves))]))
        if not shape.split:
            return [self._inputs[0].stage(chunks, shape.rows, graph=True, extra=extra, lags=lags)]
        rows = [shape.rows // 2, shape.rows - shape.rows // 2]
        first, second = self._deal(chunks, rows)
        return [
            self._inputs[0].stage(first, rows[0], graph=True, extra=extra, lags=lags),
            self._inputs[1].stage(second, rows[1], graph=True, lags=lags),
        ]

    def _hidden(self, staged: list[Staged], plan: StepPlan, lanes: Sequence[Sequence[Transport]]) -> Result:
        """`lanes` has each micro-batch's transports."""
        if not plan.halves:
            return Result(*take_turns([self._stages(staged[0], plan, lanes[0])]))
        passes = [
            profile_stages(f"micro-batch {index}", self._stages(*arguments))
            for index, arguments in enumerate(zip(staged, plan.halves, lanes, strict=True))
        ]
        return Result(torch.cat(take_turns(passes)))

    def _decode(self, staged: list[Staged], plan: StepPlan, lanes: Sequence[Sequence[Transport]]) -> Result:
        hidden = self._hidden(staged, plan, lanes).hidden
        logits = self._logits[: len(hidden)]
        self.decoder.logits(hidden, self.tp_group, logits)
        return Result(hidden, logits, self.draws.draw(logits, staged[0].extra))

    def _stages(self, staged: Staged, plan: StepPlan, transports: Sequence[Transport]) -> Stages:
        context = ForwardContext(staged.attention, transports, self.tp_group)
        return self.decoder.stages(staged.rows(self.sampled), context, plan)
