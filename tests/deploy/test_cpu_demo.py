"""The chart's CPU demo, with a tiny model, from its first probe to its shutdown hook. The tests run in order."""

import re

import numpy as np
import pytest
from pytest import approx

from moray.eplb.files import read_placement, read_trace
from tests.api.stage import COMPLETIONS, Client
from tests.deploy.pods import pods
from tests.deploy.prometheus import WINDOW, panels, prometheus
from tests.deploy.streams import LONG, assert_drains, assert_finishes, frozen, open_stream
from tests.deploy.tools import need, render, run
from tests.server import wait_until

ALIVE, READY = {"startup", "liveness"}, {"startup", "liveness", "readiness"}
RANKS = ["rank 0 on 127.0.0.2", "rank 1 on 127.0.0.2"]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def demo(tiny):
    settings = {"model": str(tiny("granite")), "max_model_len": 512, "kv_cache_memory_bytes": 1 << 24}
    settings |= {"eplb_config": {"step_interval": 10**6}, "shutdown_timeout": 300, "step_timeout": 600}
    settings |= {"max_takeover_bytes": 0}  # so that a recovery lasts until a replacement has come
    values = {"worker": {"ingressPerPod": 2}, "env": {"NCCL_MARK": "a b"}, "persistence": {"enabled": True}}
    with pods(render(values | {"serve": settings})) as demo:
        demo.start("head")
        wait_until(lambda: demo.probes("head") == READY)
        demo.serve_api(demo.serve_config)  # as the operator does, before any worker has joined
        demo.start("worker")
        with frozen(wait_until(lambda: demo.processes("ray::Rank"), 240)[0]):
            wait_until(lambda: len(demo.processes(":ingress")) == 2 and demo.probes() == ALIVE, 240)
            demo.loading = demo.client.send("/health").json["state"], demo.application["status"]
        wait_until(lambda: demo.application["status"] == "RUNNING", 300, 0.5)
        yield demo


def test_while_it_loads_it_is_alive_and_the_operator_would_not_switch_to_it(demo):
    assert demo.loading == ("loading", "DEPLOYING")


def test_once_it_serves_all_is_where_the_chart_means_it_to_be(demo):
    assert demo.probes() == demo.probes("head") == READY and demo.ready_under_budget()
    assert [rank.environ()["NCCL_MARK"] for rank in demo.processes("ray::Rank")] == ["a b", "a b"]
    assert demo.processes("moray:controller", "head")
    assert Client("http://127.0.0.1:8265").send("/api/serve/applications/").status == 401


@pytest.fixture(scope="module")
def history(demo, tmp_path_factory):
    """Eight requests, a rebalance, and a ninth request that loses a rank, all under Prometheus's eyes."""
    need("prometheus", "promtool")
    client, seen = demo.client, {}
    with prometheus(tmp_path_factory.mktemp("prometheus"), "127.0.0.1:8001") as server:
        server.when("moray_rank_steps_total")
        for number in range(8):  # each on a new connection, so both ingress replicas get some
            body = {"prompt": [7] * 40, "max_tokens": 16, "ignore_eos": True, "temperature": 0}
            client.post(COMPLETIONS, {"X-data-parallel-rank": str(number % 2)}, **body)
        assert client.send(COMPLETIONS, {"prompt": []}).status == 400
        [seen["rebalance"]] = client.post("/moray/rebalance")["groups"]
        seen["loaded"] = server.when("sum(moray_request_success_total) == 8")
        [seen["group"]] = client.send("/moray/status").json["groups"]

        ranks = [demo.rank(0), demo.rank(1)]
        stream = open_stream(client)
        busy = [rank["running"] for rank in client.send("/moray/status").json["groups"][0]["ranks"]].index(1)
        with frozen(ranks[1 - busy]):
            seen["held"], seen["busy"] = server.when("sum(moray_num_requests_running) == 1"), busy
            ranks[busy].kill()
        with frozen(wait_until(lambda: set(demo.processes("ray::Rank")) - set(ranks), 120).pop()):
            seen["down"] = server.when('moray_group_state{state="recovering"} == 1')
            seen["probes"] = demo.probes(), client.send("/health").json["state"]
            assert not demo.ready_under_budget()
        assert_finishes(stream)
        seen["end"] = server.when("sum(moray_request_success_total) == 9")
        yield server, seen


def test_while_it_recovers_it_is_alive_and_unready(demo, history):
    assert history[1]["probes"] == (ALIVE, "recovering")
    assert demo.probes() == READY


def test_the_heads_volume_has_the_trace_and_the_live_placement(demo, history):
    [trace] = wait_until(lambda: list(demo.state.glob("*.npz")))
    assert read_trace(trace).any()
    [kept] = demo.state.glob("placement-2-ranks-*.json")
    assert read_placement(kept).tolist() == history[1]["group"]["eplb"]["placement"]


def test_each_pods_log_has_the_lines_of_its_processes_once(demo, history):
    served = rf"Z INFO ingress: request id=\w+ method=POST path={COMPLETIONS} status=200 .* ttft=.*\n"
    wait_until(lambda: len(re.findall(served, demo.logs("worker"))) == 9)
    assert re.search(r"status=400 .* param=prompt", demo.logs("worker")) and "rank_losses=1" in demo.logs("worker")
    events = "Moray .* is starting", ".*rebalanced", f".*rank {history[1]['busy']} died", ".*serves again", "stats "
    wait_until(lambda: all(re.search(rf"Z \w+ controller: {event}", demo.logs("head")) for event in events))
    assert " ingress: " not in demo.logs("head") and " controller: " not in demo.logs("worker")


def test_every_panel_shows_what_happened(history):
    (server, seen), unread = history, panels()
    group, moved, busy = seen["group"], seen["rebalance"], seen["busy"]

    def shows(title, at="end", times=1):
        values = server.panel(panels()[title], seen[at])
        unread.pop(title, None)
        return {legend: value * times for legend, value in values.items()}

    requests = shows("HTTP requests", times=WINDOW)
    assert requests[f"{COMPLETIONS} 200"] == approx(9) and requests[f"{COMPLETIONS} 400"] == approx(1)
    errors = shows("Error rate")
    assert errors["failed (5xx)"] == errors["queue full (429)"] == 0 < errors["refused (4xx)"] < 0.11
    assert shows("Requests ended", times=WINDOW) == approx({"length": 9, "stop": 0, "abort": 0, "error": 0})
    assert shows("Tokens per second", times=WINDOW) == approx({"prompt": 360, "generation": 128 + LONG["max_tokens"]})
    assert shows("Mean length", "loaded") == approx({"prompt": 40, "generation": 16})
    assert shows("Speculation", "loaded") == {}, "it is off"
    assert shows("Prefix cache hits", "loaded") == approx({"of prompt tokens": 6 * 32 / 320})
    assert shows("Requests held", "held") == {"running": 1, "waiting": 0}
    assert shows("Requests per rank", "held") == {RANKS[busy]: 1, RANKS[1 - busy]: 0}
    cache = shows("KV cache in use", "held")
    assert 40 <= cache[f"engine {busy}"] * group["kv_cache_tokens"] <= 256 and cache[f"engine {1 - busy}"] == 0
    assert shows("Preemptions") == {"engine 0": 0, "engine 1": 0}
    outage = shows("Time recovering")["group 0"]
    assert 0 < shows("Time recovering", "down")["group 0"] < outage < seen["end"] - seen["held"]
    whole = shows("Request time")
    assert 0 < whole["p50"] < whole["p95"] < whole["p99"] and whole["p99"] > 0.5 * outage
    for title in ("Time to first token", "Time between tokens", "Queue time"):
        assert 0 < shows(title)["p50"] <= min(whole["p50"], shows(title)["p99"])

    load, served = np.array(group["eplb"]["expert_load"]), np.sum(group["eplb"]["rank_load"], 0)
    heat = {
        f"{layer:02} {expert:03}": load[layer, expert] / load[layer].mean() for layer, expert in np.ndindex(load.shape)
    }
    assert shows("Expert load by layer", "loaded") == approx(heat) and max(heat.values()) > 1.5
    assert shows("Balance", "loaded") == approx({"group 0": group["eplb"]["balance"]})
    assert shows("Load per rank", "loaded") == approx({f"rank {r}": served[r] / served.sum() for r in (0, 1)})
    assert shows("Rebalances and moves") == {"group 0 rebalances": 1, "group 0 moves": moved["moves"]}
    assert shows("Weights moved", times=WINDOW) == approx({"group 0": moved["bytes"]}) and moved["bytes"] > 0
    assert shows("Migrating") == {"group 0": 0}
    assert shows("Migrations given up") == {"group 0 late": 0, "group 0 corrupt": 0}

    def per_step(key):
        return {name: rank[key] / rank["steps"] for name, rank in zip(RANKS, group["ranks"], strict=True)}

    waits = per_step("peer_wait_seconds")
    assert shows("Steps per second", "loaded", WINDOW) == approx({"group 0": 8 * 16}, abs=8)
    assert shows("Step time", "loaded") == approx(per_step("step_seconds"))
    assert shows("All2all wait", "loaded") == approx(per_step("all2all_seconds"))
    assert shows("Steps in graphs", "loaded") == dict.fromkeys(RANKS, 0), "CPUs have none"
    assert all(0 < per_step("all2all_seconds")[rank] < per_step("step_seconds")[rank] for rank in RANKS)
    assert shows("Stragglers", "loaded") == approx({rank: max(waits.values()) - waits[rank] for rank in RANKS})
    assert shows("Groups by state", "down") == {"loading": 0, "serving": 0, "recovering": 1, "failed": 0}
    assert shows("Groups by state")["serving"] == 1
    assert (shows("Ranks that serve", "down"), shows("Ranks that serve")) == ({"group 0": 0}, {"group 0": 2})
    assert shows("Recoveries") == {"group 0": 1}
    assert shows("Requests moved")[f"engine {busy}"] >= 1
    assert not unread


def test_promtool_passes_the_metrics_and_the_rules_find_theirs(demo, history):
    server, seen = history
    checked = run("promtool", "check", "metrics", input=demo.client.send("/metrics").data.decode(), check=False)
    named_by_vllm = 'moray_iteration_tokens_total non-counter metrics should not have "_total" suffix'
    assert (checked.stdout + checked.stderr).splitlines() == [named_by_vllm]
    [rules] = server.send("/api/v1/rules").json["data"]["groups"]
    for rule in rules["rules"]:
        assert rule["health"] == "ok" and rule["state"] != "firing"
        for name in re.findall(r"moray_\w+", rule["query"]):
            assert server.query(name, seen["loaded"])


def test_a_wedged_ingress_fails_the_liveness_probe(demo):
    with frozen(*demo.processes(":ingress")):
        assert not demo.probe("liveness")
    wait_until(lambda: demo.probes() == READY)


def test_the_shutdown_hooks_let_open_streams_finish(demo):
    assert_drains(demo.client, demo.rank(0), lambda: demo.hook("worker"))
    assert demo.probes() == ALIVE
    assert demo.hook("head").wait(300) == 0
