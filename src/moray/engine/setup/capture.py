"""What a runner does together with its new group before it serves: a first step, and the capture of its graphs."""

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.engine.progress import Progress
from moray.engine.runner.graphs import graph_buckets
from moray.engine.runner.runner import Runner
from moray.messages.plan import StepPlan
from moray.moe.backends import MoeChoice
from moray.moe.transports.base import TransportSpec


def prepare_runner(
    runner: Runner, group: Group, config: EngineConfig, backends: MoeChoice, wire: TransportSpec, progress: Progress
) -> None:
    """Collective."""
    if config.enable_dbo and group.size > 1:
        runner.split_from = max(config.dbo_prefill_token_threshold, 2 * wire.small_steps + 2)
    runner.forward([], group.rank, StepPlan((1,) * group.size, wire.capacity))  # proves and connects the transport
    if runner.device.type == "cuda":
        buckets = graph_buckets(config, backends, wire, runner.attention)
        runner.capture_graphs(buckets, group.size, wire.capacity, progress)
