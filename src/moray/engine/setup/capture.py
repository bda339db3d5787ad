"""What a runner does together with its new group before it serves: a first step, and the capture of its graphs."""

from collections.abc import Callable
from contextlib import suppress

import torch

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.engine.progress import Progress
from moray.engine.runner.graphs import GraphPool, StepRecorder, Value, graph_buckets
from moray.engine.runner.runner import Runner
from moray.engine.runner.step_planner import StepPlanner
from moray.messages.plan import Buckets, StepPlan
from moray.moe.backends import MoeChoice
from moray.moe.transports.base import TransportSpec


def step_planner(config: EngineConfig, backends: MoeChoice, wire: TransportSpec, buckets: Buckets) -> StepPlanner:
    splits = config.enable_dbo and config.exchanges_tokens
    return StepPlanner(
        ranks=config.group_size,
        capacity=wire.capacity,
        peak_capacity=wire.peak_capacity,
        tp_size=config.tensor_parallel_size,
        buckets=buckets,
        whole_rows=backends.graph_rows(wire, config.token_budget),
        same_graph=backends.transport.same_graph,
        split_decodes=config.dbo_decode_token_threshold if splits and backends.transport.splits_decodes else None,
        split_mixed=config.dbo_prefill_token_threshold if splits else None,
    )


def prepare_runner(
    runner: Runner,
    group: Group,
    config: EngineConfig,
    backends: MoeChoice,
    wire: TransportSpec,
    progress: Progress,
    recorder: Callable[[], StepRecorder],
) -> None:
    """Collective."""
    runner.forward([], group.rank, StepPlan((1,) * group.size, wire.capacity))  # proves and connects the transport
    runner.planner = step_planner(config, backends, wire, graph_buckets(config, backends, runner.attention))
    if shapes := runner.planner.all_shapes():
        progress.begin("capturing graphs")
        runner.capture_graphs(recorder(), progress.advance, shapes)


class LazyGraphPool(GraphPool):
    """For a group whose streams are waiting: a step runs eagerly when it is first needed, and is captured then.

    That run is the warm-up that a capture needs, and a capture runs nothing, so no rank needs its peers for one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_largest = self._live = False

    def capture(self, step: Callable[[], Value]) -> Callable[[], Value]:
        if not self._has_largest:  # it comes first, and the others reuse its memory
            self._has_largest = True
            return super().capture(step)
        replay: Callable[[], Value] | None = None

        def run() -> Value:
            nonlocal replay
            if replay:
                return replay()
            self._live = True
            result = step()
            self._live = False
            replay = self._record(step)
            return result

        return run

    def on_host(self, function: Callable[[], None]) -> None:
        if self._live:
            function()
        else:
            super().on_host(function)

    def _record(self, step: Callable[[], Value]) -> Callable[[], Value]:
        with torch.cuda.stream(self._stream):
            self._begin()
            try:
                result = step()
            except BaseException:  # another peer is lost, and a stream that still captures would end this rank too
                with suppress(RuntimeError):
                    self._end()
                raise
            self._end()
        calls, self._calls = self._calls, []

        def replay() -> Value:
            for call in calls:
                call()
            return result

        return replay
