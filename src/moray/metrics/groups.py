"""The metrics that follow from the groups' entries in the controller's status."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from moray.config.serve import ServeConfig
from moray.messages.requests import PAGE_SIZE
from moray.messages.status import AGE_BOUNDS, PageAges
from moray.metrics.requests import LABELS, Histogram, RequestMetrics

Groups = Sequence[Mapping[str, Any]]
HEAT_COLUMNS = 32
RANK_COUNTERS = {
    "steps": "Steps in which some rank of the group had tokens.",
    "graph_steps": "Those of its steps that replayed CUDA graphs.",
    "step_seconds": "Time in its steps.",
    "peer_wait_seconds": "Time waiting for the other ranks to agree a step. A straggler waits least.",
    "all2all_seconds": "Time waiting in dispatch and combine.",
}
PAGE_AGES = {
    "lifetime": "From when a sampled page was filled to its eviction from the prefix cache.",
    "idle_before_evict": "From a sampled page's last use to its eviction.",
    "reuse_gap": "Between two uses of a sampled page.",
}


def engines(groups: Groups, tensor_parallel_size: int) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """A TP group is one engine, and its first rank has the numbers."""
    for rank in (rank for group in groups for rank in group["ranks"]):
        engine, part = divmod(rank["rank"], tensor_parallel_size)
        if part == 0:
            yield engine, rank


def engine_families(groups: Groups, config: ServeConfig, requests: RequestMetrics) -> Iterator[Metric]:
    """Under vLLM's names."""
    prefix, model_name = config.metrics_prefix, config.model_names[0]
    families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
        "running": GaugeMetricFamily(f"{prefix}num_requests_running", "Sequences in the batch.", labels=LABELS),
        "waiting": GaugeMetricFamily(f"{prefix}num_requests_waiting", "Sequences in the queue.", labels=LABELS),
        "kv_usage": GaugeMetricFamily(f"{prefix}kv_cache_usage_perc", "KV cache in use, from 0 to 1.", labels=LABELS),
        "preemptions": CounterMetricFamily(f"{prefix}num_preemptions", "Evictions from the KV cache.", labels=LABELS),
    }
    text = "Steps, and the tokens computed in them. It has no buckets."
    steps = HistogramMetricFamily(f"{prefix}iteration_tokens_total", text, labels=LABELS)
    text = "Sequences that wait for room, or that are deferred until their group has recovered."
    reasons = GaugeMetricFamily(f"{prefix}num_requests_waiting_by_reason", text, labels=[*LABELS, "reason"])
    for engine, rank in engines(groups, config.tensor_parallel_size):
        deferred = 0 if rank["state"] == "serving" else rank["waiting"]
        reasons.add_metric([model_name, str(engine), "capacity"], rank["waiting"] - deferred)
        reasons.add_metric([model_name, str(engine), "deferred"], deferred)
        for key, family in families.items():
            family.add_metric([model_name, str(engine)], rank[key])
        steps.add_metric([model_name, str(engine)], [("+Inf", rank["steps"])], requests.computed_tokens(engine))
    yield from (*families.values(), steps, reasons)


def draft_families(groups: Groups, config: ServeConfig) -> Iterator[Metric]:
    """Under vLLM's names. Without speculation they have no series."""
    name, model_name = f"{config.metrics_prefix}spec_decode_num", config.model_names[0]
    drafts = CounterMetricFamily(f"{name}_drafts", "Times that a sequence had drafts in a step.", labels=LABELS)
    drafted = CounterMetricFamily(f"{name}_draft_tokens", "Tokens that were guessed.", labels=LABELS)
    accepted = CounterMetricFamily(f"{name}_accepted_tokens", "Guessed tokens that were right.", labels=LABELS)
    text = "The same, by their place among a step's drafts."
    by_position = CounterMetricFamily(f"{name}_accepted_tokens_per_pos", text, labels=[*LABELS, "position"])
    for engine, rank in engines(groups, config.tensor_parallel_size) if config.speculative_config.method else ():
        labels = [model_name, str(engine)]
        drafts.add_metric(labels, rank["drafts"])
        drafted.add_metric(labels, rank["draft_tokens"])
        accepted.add_metric(labels, sum(rank["accepted_by_position"]))
        for position, count in enumerate(rank["accepted_by_position"]):
            by_position.add_metric([*labels, str(position)], count)
    yield from (drafts, drafted, accepted, by_position)


def page_families(groups: Groups, config: ServeConfig) -> Iterator[Metric]:
    for place, name in enumerate(PageAges._fields):
        family = HistogramMetricFamily(
            f"{config.metrics_prefix}kv_block_{name}_seconds", PAGE_AGES[name], labels=LABELS
        )
        for engine, rank in engines(groups, config.tensor_parallel_size):
            ages = Histogram(AGE_BOUNDS)
            ages.counts, ages.total = rank["page_ages"][place]
            ages.report(family, [config.model_names[0], str(engine)])
        yield family


def cache_info(groups: Groups, config: ServeConfig) -> Metric:
    """Gateways that route by KV use read the cache's size from these labels."""
    labels = ["engine", "block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching"]
    info = GaugeMetricFamily(f"{config.metrics_prefix}cache_config_info", "The KV cache's settings.", labels=labels)
    for group in groups:
        if "kv_cache_tokens" in group:  # once it has loaded
            pages = group["kv_cache_tokens"] // PAGE_SIZE
            for engine, _ in engines([group], config.tensor_parallel_size):
                values = engine, PAGE_SIZE, pages, config.kv_cache_dtype, config.enable_prefix_caching
                info.add_metric(list(map(str, values)), 1)
    return info


def rank_families(groups: Groups) -> Iterator[Metric]:
    labels = ["group", "rank", "node"]
    families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
        key: CounterMetricFamily(f"moray_rank_{key}", text, labels=labels) for key, text in RANK_COUNTERS.items()
    }
    held = GaugeMetricFamily("moray_rank_requests", "Sequences that run or wait on the rank.", labels=labels)
    for index, group in enumerate(groups):
        for rank in group["ranks"]:
            names = [str(index), str(rank["rank"]), rank["node"]]
            held.add_metric(names, rank["running"] + rank["waiting"])
            for key, family in families.items():
                family.add_metric(names, rank[key])
    yield from (*families.values(), held)


def group_families(groups: Groups) -> Iterator[Metric]:
    state = GaugeMetricFamily("moray_group_state", "1 for the state that the group is in.", labels=["group", "state"])
    restarts = CounterMetricFamily("moray_group_restarts", "Times that it failed and served again.", labels=["group"])
    lost = CounterMetricFamily("moray_group_recovery_seconds", "Time spent recovering.", labels=["group"])
    size = GaugeMetricFamily("moray_group_size", "Ranks that the group is meant to have.", labels=["group"])
    serving = GaugeMetricFamily("moray_group_serving_ranks", "Ranks that serve in the group.", labels=["group"])
    labels = ["group", "rank", "cause", "phase"]
    faults = CounterMetricFamily("moray_rank_faults", "Ranks that were given up.", labels=labels)
    step = GaugeMetricFamily("moray_last_fault_step", "The step of the group's latest fault.", labels=labels)
    for index, group in enumerate(groups):
        for name in dict.fromkeys(["loading", "serving", "recovering", "failed", group["state"]]):
            state.add_metric([str(index), name], name == group["state"])
        restarts.add_metric([str(index)], group["restarts"])
        lost.add_metric([str(index)], group["recovery_seconds"])
        size.add_metric([str(index)], group["size"])
        serving.add_metric([str(index)], sum(rank["state"] == "serving" for rank in group["ranks"]))
        for fault in group["faults"]:
            faults.add_metric([str(index), str(fault["rank"]), fault["cause"], fault["phase"]], fault["count"])
        if fault := group["last_fault"]:
            step.add_metric([str(index), str(fault["rank"]), fault["cause"], fault["phase"]], fault["step"])
    yield from (state, restarts, lost, size, serving, faults, step)


def expert_heat(groups: Groups) -> Metric:
    """At most HEAT_COLUMNS series a layer: with more experts than that, each shows the busiest of a run."""
    text = "An expert's tokens in the window, over the mean of its layer."
    heat = GaugeMetricFamily("moray_expert_heat", text, labels=["layer", "experts"])
    loads = [group["eplb"]["expert_load"] for group in groups if group["eplb"]]
    if not loads:
        return heat
    for layer, load in enumerate(np.sum(loads, 0)):
        if not load.any():
            continue
        run = math.ceil(len(load) / HEAT_COLUMNS)
        for first in range(0, len(load), run):
            part = load[first : first + run]
            name = f"{first:03}" if len(part) == 1 else f"{first:03}-{first + len(part) - 1:03}"  # so that they sort
            heat.add_metric([f"{layer:02}", name], part.max() / load.mean())
    return heat
