"""Runs a draft model's passes, eagerly or by replaying graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from moray.attention.cache import AttentionBackend
from moray.comm.tensor_parallel import TPGroup
from moray.engine.runner.graphs import StepRecorder
from moray.engine.runner.inputs import Inputs, Staged
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.runner.stretches import HostLane
from moray.messages.plan import GraphShape, StepPlan
from moray.models.decoder import ForwardContext
from moray.models.drafters.base import DraftDecoder
from moray.moe.layer import take_turns
from moray.moe.transports.base import Transport
from moray.scheduler.sequence import Chunk


class DraftRunner:
    """Like `Runner`, for one layer: no pass is split, and each ends in hidden states."""

    planner: StepPlanner

    def __init__(
        self,
        decoder: DraftDecoder,
        attention: AttentionBackend,
        transport: Transport,
        tp_group: TPGroup,
        sampled: Tensor,
        max_sequences: int,
    ) -> None:
        self.decoder, self.tp_group, self.transport, self.sampled = decoder, tp_group, transport, sampled
        self._inputs, self._max_sequences = Inputs(attention, tp_group), max_sequences
        self._graphs: dict[GraphShape, Callable[[], Tensor]] = {}

    def capture_graphs(self, planner: StepPlanner, recorder: Callable[[], StepRecorder]) -> None:
        """Collective. From here on, its passes follow that planner."""
        self.planner = replace(planner, split_decodes=None, split_mixed=None)
        if not (shapes := self.planner.all_shapes()):
            return
        pool = recorder()
        self._lane = HostLane(self.decoder, max(shape.rows * (not shape.reach) for shape in shapes), pool.on_host)
        for shape in shapes:
            transport = self.transport if shape.reach else self._lane.detour(self.transport)
            step = partial(self._hidden, self._stage_graph([], shape), self.planner.capture_plan(shape), transport)
            self._graphs[shape] = pool.capture(step)

    def forward(self, chunks: Sequence[Chunk], rank: int, plan: StepPlan) -> Tensor:
        """Collective. The result lasts until the next pass."""
        if not plan.shapes:
            return self._hidden(self._inputs.stage(chunks, plan.rows[rank], graph=False), plan, self.transport)
        self._stage_graph(chunks, plan.shapes[rank])
        if not plan.graph:
            self._lane.begin(plan, rank)
        elif self.decoder.moe_layers:
            self.transport.before_replay()
        return self._graphs[plan.shapes[rank]]()

    def _stage_graph(self, chunks: Sequence[Chunk], shape: GraphShape) -> Staged:
        room = min(shape.rows * self.tp_group.size, self._max_sequences + 1) if shape.mixed else 0
        return self._inputs.stage(chunks, shape.rows, graph=True, room=room)

    def _hidden(self, staged: Staged, plan: StepPlan, transport: Transport) -> Tensor:
        context = ForwardContext(staged.attention, [transport], self.tp_group)
        return take_turns([self.decoder.stages(staged.rows(self.sampled), context, plan)])[0]
