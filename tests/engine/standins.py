"""Stand-ins that let the CPU take the paths which a GPU takes."""

from dataclasses import replace

from moray.engine.sampling.sampler import Samples
from moray.messages.plan import Buckets
from moray.moe.table import ALL_TRANSPORTS


class RunAgain:
    """A graph's replay is a run of the same step, on the inputs that it was captured with."""

    def capture(self, step):
        return step

    def on_host(self, function):
        function()


def as_on_a_gpu(engine, decode=(1, 4, 8, 32), mixed=(16, 48), **changes):
    """Small steps are padded to a bucket, and each step is queued before the last one's tokens arrive."""
    runner, resolved = engine.runner, engine.worker.model.resolved
    backends = replace(resolved.backends, experts=ALL_TRANSPORTS["local"])  # as if a graph could hold the experts
    whole_rows = backends.graph_rows(engine.worker.model.wire, max(decode + mixed))
    changes = {"buckets": Buckets(list(decode), list(mixed)), "whole_rows": whole_rows} | changes
    runner.planner = replace(runner.planner, **changes)
    runner.capture_graphs(RunAgain(), lambda done: None, runner.planner.all_shapes())
    engine.eager_waits = False
    Samples.ready = lambda _: False
