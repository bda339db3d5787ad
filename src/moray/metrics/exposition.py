"""The text of /metrics."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from moray.config.serve import ServeConfig
from moray.metrics.groups import Groups, engine_families, expert_heat, group_families, rank_families
from moray.metrics.requests import RequestMetrics


class Exposition(Collector):
    def __init__(self, config: ServeConfig, requests: RequestMetrics, groups: Groups) -> None:
        self._config, self._requests, self._groups = config, requests, groups

    def collect(self) -> Iterator[Metric]:
        config, groups = self._config, self._groups
        yield from self._requests.families(sum(group["size"] for group in groups) // config.tensor_parallel_size)
        yield from engine_families(groups, config.metrics_prefix, config.model_names[0], config.tensor_parallel_size)
        yield from rank_families(groups)
        yield from group_families(groups)
        yield expert_heat(groups)

    def text(self) -> str:
        return generate_latest(self).decode()
