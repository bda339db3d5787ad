"""The text of /metrics."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moray.config.serve import ServeConfig
from moray.metrics.build import build_info
from moray.metrics.groups import (
    Groups,
    cache_info,
    draft_families,
    engine_families,
    expert_heat,
    group_families,
    page_families,
    rank_families,
)
from moray.metrics.http import HttpTally
from moray.metrics.requests import RequestMetrics


class Exposition(Collector):
    def __init__(self, config: ServeConfig, requests: RequestMetrics, http: HttpTally, groups: Groups) -> None:
        self._config, self._requests, self._http, self._groups = config, requests, http, groups

    def collect(self) -> Iterator[Metric]:
        config, groups = self._config, self._groups
        yield from self._requests.families(sum(group["size"] for group in groups) // config.tensor_parallel_size)
        yield from engine_families(groups, config, self._requests)
        yield from draft_families(groups, config)
        yield cache_info(groups, config)
        yield from page_families(groups, config)
        yield from self._http.families()
        yield self._http.rejection_family(config.metrics_prefix, config.model_names[0])
        yield from rank_families(groups)
        yield from group_families(groups)
        yield expert_heat(groups)
        build = GaugeMetricFamily("moray_build_info", "The versions that serve.", labels=list(build_info()))
        build.add_metric(list(build_info().values()), 1)
        yield build

    def text(self) -> str:
        return generate_latest(self).decode()
