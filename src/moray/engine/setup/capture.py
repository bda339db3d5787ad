"""What a runner does together with its new group before it serves: a first step, and the capture of its graphs."""

from collections.abc import Callable

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.engine.progress import Progress
from moray.engine.runner.graphs import StepRecorder, graph_buckets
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
