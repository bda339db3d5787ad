"""The metrics of expert load balancing. Their number depends on layers and ranks, never on experts or on time."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

HOT_EXPERTS = 4  # of each layer


class EplbMetrics(Collector):
    """From what each group says under `eplb` in the status, which is None until it has loaded."""

    def __init__(self, groups: Sequence[Mapping[str, Any] | None]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"moray_eplb_{name}", text, labels=["group", *labels])

        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"moray_eplb_{name}", text, labels=["group", *labels])

        balance = gauge("balance", "Mean over maximum rank load in the window, averaged over layers.")
        rank_load = gauge("rank_load", "Tokens that a rank's experts took in the window, in all layers.", "rank")
        expert_load = gauge("expert_load", "Tokens of a layer's busiest experts in the window.", "layer", "place")
        expert_id = gauge("expert_id", "The expert that has this place in moray_eplb_expert_load.", "layer", "place")
        migrating = gauge("migrating", "1 while experts are moving.")
        rebalances = counter("rebalances", "Migrations completed.")
        moves = counter("moves", "Experts that arrived on a rank and were committed.")
        sent = counter("bytes", "Bytes of experts sent between ranks.")
        failures = counter("failures", "Migrations given up.", "reason")
        for index, status in enumerate(self._groups):
            if status is None:
                continue
            group = str(index)
            for family in (migrating, rebalances, moves, sent):
                family.add_metric([group], status[family.name.removeprefix("moray_eplb_")])
            for reason, count in status["failures"].items():
                failures.add_metric([group, reason], count)
            per_rank = list(zip(*status["rank_load"], strict=True))
            for rank, loads in zip(status["ranks"], per_rank, strict=True):
                rank_load.add_metric([group, str(rank)], sum(loads))
            if status["balance"] is None:
                continue
            balance.add_metric([group], status["balance"])
            for layer, load in enumerate(status["expert_load"]):
                for place, expert in enumerate(heapq.nlargest(HOT_EXPERTS, range(len(load)), load.__getitem__), 1):
                    expert_load.add_metric([group, str(layer), str(place)], load[expert])
                    expert_id.add_metric([group, str(layer), str(place)], expert)
        yield from (balance, rank_load, expert_load, expert_id, migrating, rebalances, moves, sent, failures)
