"""What the ingress counts, in front of scripted ranks, and how the text of /metrics adds it up."""

from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moray.actors.history import History
from moray.api import limits
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from moray.messages.status import Load, Totals
from moray.metrics.exposition import Exposition
from moray.metrics.http import HttpTally
from moray.metrics.requests import RequestMetrics
from moray.metrics.stats import PeriodicStats
from moray.scheduler import page_ages
from tests.api.scripted import write_model
from tests.api.stage import COMPLETIONS, staged
from tests.client.scheduling import scheduling_ranks
from tests.server import wait_until


@pytest.fixture
def stage(tmp_path):
    with staged(write_model(tmp_path, "granite"), ranks=2) as running:
        yield running


def samples(config, replicas=(), groups=(), http=()):
    requests = RequestMetrics(config.metrics_prefix, config.model_names[0])
    for tallies in replicas:
        requests.add(tallies)
    all_http = HttpTally()
    for tally in http:
        all_http.add(tally)
    text = Exposition(config, requests, all_http, groups).text()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    values = [sample.value for sample in found if sample.name == name and sample.labels.items() >= labels.items()]
    assert values, name
    return sum(values)


def group(ranks=2, load=None):
    entry = {"node": "n", "state": "serving", **Load(3, 2, 0.25)._asdict(), **Totals(preemptions=7)._asdict()}
    eplb = None if load is None else {"expert_load": load}
    members = [entry | {"rank": rank} for rank in range(ranks)]
    return {"state": "serving", "size": 2, "ranks": members, "eplb": eplb, **History().status()}


def test_every_way_to_end_is_counted_once_and_replicas_add_up(stage):
    stage.say("Hello there, world")
    second = {"X-data-parallel-rank": "1"}
    usages = [
        stage.post(COMPLETIONS, second, prompt=[5] * 10, **fields)["usage"]
        for fields in ({"max_tokens": 99}, {"max_tokens": 99, "stop": ","}, {"max_tokens": 2, "n": 3})
    ]
    assert stage.send(COMPLETIONS, {"prompt": []}).status == 400
    stage.say(lambda request, output: 5)
    for rank in stage.ranks:
        rank.step_seconds = 0.05
    with stage.open(COMPLETIONS, prompt=[5] * 10, max_tokens=1000, stream=True) as connection:
        while b"data: " not in connection.recv(4096):
            pass
    wait_until(lambda: not stage.running)

    found = samples(stage.config, [stage.dispatcher.tallies] * 2)
    ends = {"stop": 2, "length": 3, "abort": 1, "error": 0}
    assert {end: total(found, "moray_request_success_total", finished_reason=end) / 2 for end in ends} == ends
    assert total(found, "moray_prompt_tokens_total", model_name="m") == 2 * 60
    assert total(found, "moray_request_generation_tokens_sum", engine="1") == 2 * sum(
        usage["completion_tokens"] for usage in usages
    )
    assert total(found, "moray_request_prompt_tokens_bucket", le="10.0") == 2 * 5
    assert total(found, "moray_request_prompt_tokens_bucket", le="5.0") == 0
    firsts, gaps = (total(found, f"moray_{n}_seconds_count") for n in ("time_to_first_token", "inter_token_latency"))
    assert (firsts, firsts + gaps) == (2 * 6, total(found, "moray_generation_tokens_total"))


def test_a_requests_phases_and_sizes_add_up(stage):
    stage.say(lambda request, output: 5)
    for _ in range(2):
        stage.post(COMPLETIONS, {"X-data-parallel-rank": "0"}, prompt=[5] * 40, max_tokens=4)
    stage.post(COMPLETIONS, prompt=[[6], [7]], max_tokens=3, n=3)
    wait_until(lambda: not stage.dispatcher.jobs)
    found = samples(stage.config, [stage.dispatcher.tallies], [group()])
    sizes = {"params_n": 8, "max_num_generation_tokens": 14, "params_max_tokens": 26, "prefill_kv_computed_tokens": 54}
    assert {name: total(found, f"moray_request_{name}_sum") for name in sizes} == sizes
    assert total(found, "moray_request_params_n_count") == 4
    assert total(found, "moray_prompt_tokens_cached_total") == 32
    assert total(found, "moray_prompt_tokens_by_source_total", source="local_compute") == 54
    assert total(found, "moray_iteration_tokens_total_sum") == 54 + 26
    prefill, decode, both = (
        total(found, f"moray_request_{phase}_time_seconds_sum") for phase in ("prefill", "decode", "inference")
    )
    assert 0 < prefill <= total(found, "moray_time_to_first_token_seconds_sum")
    assert decode == pytest.approx(total(found, "moray_inter_token_latency_seconds_sum"))
    assert both == pytest.approx(prefill + decode)
    assert total(found, "moray_request_time_per_output_token_seconds_count") == 8


def test_each_429_is_counted_by_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_PROMPT_TOKENS", 20_000)
    with staged(write_model(tmp_path, "granite"), max_num_seqs=4, max_queued_requests=0) as stage:
        stage.ranks[0].held = True
        long = {"prompt": [[270] * 8000] * 2}
        with stage.open(COMPLETIONS, **long):
            wait_until(lambda: stage.running == 2)
            for body in (long, long, {"prompt": "a", "n": 3}):
                assert stage.send(COMPLETIONS, body).status == 429
            found = samples(stage.config, http=[stage.on_loop(stage.api.request_log.take_tally)])
    expected = {"max_num_queued_tokens": 2, "max_num_queued_reqs": 1}
    assert {why: total(found, "moray_admission_rejections_total", reason=why) for why in expected} == expected


def test_the_build_info_is_that_of_the_version_route(stage):
    versions = stage.send("/version").json
    assert [(s.labels, s.value) for s in samples(stage.config) if s.name == "moray_build_info"] == [(versions, 1)]


def test_waiting_is_deferred_while_the_group_recovers():
    members = group()
    members["ranks"][1]["state"] = "recovering"
    found = samples(ServeConfig(model="m"), groups=[members])
    waiting = {(s.labels["engine"], s.labels["reason"]): s.value for s in found if s.name.endswith("waiting_by_reason")}
    assert waiting == {("0", "capacity"): 2, ("0", "deferred"): 0, ("1", "capacity"): 0, ("1", "deferred"): 2}


def test_a_pages_ages_are_those_from_its_filling_over_its_reuse_to_its_eviction(tmp_path, monkeypatch):
    with staged(write_model(tmp_path, "granite")) as stage:
        (rank,) = scheduling_ranks(stage, pages=5)
        for now, prompt in [(100, [5] * 20), (103, [5] * 20), (150, [6] * 60)]:
            monkeypatch.setattr(page_ages, "time", SimpleNamespace(monotonic=lambda now=now: now))
            stage.post(COMPLETIONS, prompt=prompt, max_tokens=1)
    members = group(1)
    members["ranks"][0]["page_ages"] = rank.scheduler.pool.clock.ages
    found = samples(stage.config, groups=[members])
    expected = {"lifetime": 50, "idle_before_evict": 47, "reuse_gap": 3}
    assert {name: total(found, f"moray_kv_block_{name}_seconds_sum") for name in expected} == expected
    assert [total(found, "moray_kv_block_reuse_gap_seconds_bucket", le=le) for le in ("1.0", "5.0")] == [0, 1]


def test_preemptions_are_counted_by_request(tmp_path):
    with staged(write_model(tmp_path, "granite")) as stage:
        (rank,) = scheduling_ranks(stage, pages=13)
        stage.post(COMPLETIONS, prompt=[[5] * 40, [6] * 40, [7] * 40], max_tokens=100)
        found = samples(stage.config, [stage.dispatcher.tallies])
    assert total(found, "moray_request_num_preemptions_count") == 3
    assert total(found, "moray_request_num_preemptions_sum") == rank.scheduler.preemptions > 0


def test_every_series_of_vllms_dashboards_is_there():
    """Those that the three Grafana dashboards of vLLM 0.35.0 query, each by `model_name`."""
    histograms = """e2e_request_latency_seconds inter_token_latency_seconds time_to_first_token_seconds
        request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds iteration_tokens_total
        request_time_per_output_token_seconds request_prompt_tokens request_generation_tokens
        request_max_num_generation_tokens"""
    others = """generation_tokens_total prompt_tokens_total request_success_total kv_cache_usage_perc
        num_requests_running num_requests_waiting"""
    wanted = {f"{name}_{part}" for name in histograms.split() for part in ("bucket", "sum", "count")}
    found = samples(ServeConfig(model="m", metrics_prefix="vllm:"), groups=[group() | {"kv_cache_tokens": 160}])
    names = {sample.name for sample in found if sample.labels.get("model_name") == "m"}
    assert {f"vllm:{name}" for name in wanted | set(others.split())} <= names
    assert total(found, "vllm:cache_config_info", engine="1", block_size="16", num_gpu_blocks="10") == 1


def test_the_periodic_line_gives_rates_and_falls_silent_when_idle(stage):
    requests = RequestMetrics("moray_", "m")
    stats = PeriodicStats(requests, 1)
    assert stats.take([], 10) is None
    for _ in range(2):
        stage.post(COMPLETIONS, {"X-data-parallel-rank": "0"}, prompt=[5] * 40, max_tokens=5)
    requests.add(stage.dispatcher.tallies)
    rates = {"prompt_tokens_per_s": 8, "output_tokens_per_s": 1, "prefix_hit_rate": 0.4}
    assert stats.take([group()], 10) == rates | {"running": 6, "waiting": 4, "kv_usage": 0.25}
    assert not any(stats.take([], 10).values())
    assert stats.take([], 10) is None


def latencies(stage):
    """Of one request of four tokens, 0.1 s apart: TTFT, the sum of the gaps, and the whole."""
    stage.say(lambda request, output: 5)
    for rank in stage.ranks:
        rank.step_seconds = 0.1
    stage.post(COMPLETIONS, prompt=[5], max_tokens=4)
    found = samples(stage.config, [stage.dispatcher.tallies])
    names = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    return [total(found, f"moray_{name}_seconds_sum") for name in names]


def test_ttft_and_the_gaps_lie_within_the_whole_latency(stage):
    first, gaps, whole = latencies(stage)
    assert 0 < first < first + gaps <= whole


@pytest.mark.slow
def test_latencies_are_those_that_the_client_has(stage):
    first, gaps, whole = latencies(stage)
    assert 0.29 <= first + gaps <= whole < first + gaps + 0.5 and gaps > 0.1


def test_the_prefix_gives_vllms_names_and_leaves_the_others():
    found = samples(ServeConfig(model="m", metrics_prefix="vllm:"), groups=[group()])
    expected = {"num_requests_running": 3, "num_requests_waiting": 2, "kv_cache_usage_perc": 0.25}
    expected |= {"num_preemptions_total": 7, "prompt_tokens_total": 0, "time_to_first_token_seconds_count": 0}
    assert {name: total(found, f"vllm:{name}", model_name="m", engine="1") for name in expected} == expected
    assert total(found, "moray_rank_requests") == 10


@pytest.mark.parametrize("flags", [{"metrics_prefix": "my-"}, {"metrics_port": 8000}, {"shutdown_timeout": -1}])
def test_bad_settings_are_named(flags):
    with pytest.raises(MorayError, match=next(iter(flags)).replace("_", "-")):
        ServeConfig.parse({"model": "m"}, flags)


@pytest.mark.parametrize(("experts", "columns", "hot"), [(32, 32, "031"), (256, 32, "248-255"), (70, 24, "069")])
def test_the_heat_map_is_bounded_and_hides_no_hot_expert(experts, columns, hot):
    load = np.zeros((2, experts), int)
    load[0, -1] = 5
    found = samples(ServeConfig(model="m"), groups=[group(load=load.tolist()), group(0)])
    heat = {sample.labels["experts"]: sample.value for sample in found if sample.name == "moray_expert_heat"}
    assert len(heat) == columns and heat[hot] == sum(heat.values()) == pytest.approx(experts)
