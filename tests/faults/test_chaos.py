"""One server on two Ray nodes, under 32 streams, while its ranks, its controller and its worker node are struck."""

import random
import time
import urllib.error
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import psutil
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from tests.api.stage import COMPLETIONS, Client
from tests.faults.nodes import WORKER, assert_nothing_is_reserved, replica, two_nodes
from tests.faults.traffic import Traffic, bodies, read_stream
from tests.server import alive, serve, wait_until

STEP_TIMEOUT, PATIENCE = 8, 300
FLAGS = [
    *("-dp", 3, "--deterministic", "--kv-cache-memory-bytes", 1 << 25, "--max-num-batched-tokens", 128),
    *("--logging-config.formatter", "json", "--max-queued-requests", 256, "--async-scheduling"),
    *("--step-timeout", STEP_TIMEOUT, "--enable-eplb", "--eplb-config"),
    '{"num_redundant_experts": 4, "window_size": 8, "step_interval": 1000000, "bytes_per_step": 16384}',
]


class Deployment:
    def __init__(self, server, worker):
        self.server, self.worker, self.size = server, worker, 3
        self.requests = bodies(36, (30, 60))
        with ThreadPoolExecutor(24) as pool:
            self.expected = list(pool.map(lambda body: read_stream(server.url, body), self.requests))

    def traffic(self):
        return Traffic(self.server.url, self.requests, 32)

    def until(self, condition):
        """The group's status, once it meets the condition."""

        def met():
            with suppress(urllib.error.HTTPError):  # the controller is away
                return next(filter(condition, self.server.request("/moray/status")["groups"]), None)

        return wait_until(met, PATIENCE, 0.25)

    def whole(self, without=()):
        def is_whole(group):
            ranks = [rank for rank in group["ranks"] if rank["state"] == "serving" and rank["pid"] not in without]
            return len(ranks) == self.size

        return self.until(is_whole)

    def scale(self, size):
        assert self.server.request("/scale_elastic_ep", {"new_data_parallel_size": size})["data_parallel_size"] == size
        self.size = size

    def metric(self, name, **labels):
        with urllib.request.urlopen(self.server.url + "/metrics") as response:
            samples = [s for family in text_string_to_metric_families(response.read().decode()) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())

    # Each fault gives the processes that must not serve afterwards.

    def kill_rank(self, rng):
        victim = psutil.Process(rng.choice(self.whole()["ranks"])["pid"])
        victim.kill()
        return [victim]

    def freeze_rank(self, rng):
        victim = psutil.Process(rng.choice(self.whole()["ranks"])["pid"])
        victim.suspend()
        return [victim]

    def kill_controller(self, rng):
        self.whole()
        victim = replica("controller")
        victim.kill()
        return [victim]

    def kill_node(self, rng):
        victims = [psutil.Process(rank["pid"]) for rank in self.whole()["ranks"] if rank["node"] == WORKER]
        assert victims
        self.worker.kill()
        self.worker.start()
        return victims

    def during_migration(self, rng):
        self.migrate(rng)
        return rng.choice([self.kill_rank, self.kill_rank, self.freeze_rank])(rng)

    def during_recovery(self, rng):
        """A survivor as it takes over, or any rank while the replacement loads or joins."""
        (first,) = self.kill_rank(rng)
        phases = rng.choice([None, None, ("starting", "fetching"), ("loading", "waiting for peers", "connecting")])

        def ripe(group):
            new = [rank for rank in group["ranks"] if rank["pid"] not in before]
            return not phases or any(rank["phase"] in phases or rank["state"] == "serving" for rank in new)

        before = [rank["pid"] for rank in self.until(bool)["ranks"]]
        time.sleep(rng.uniform(0, 0.1))
        second = psutil.Process(rng.choice([r["pid"] for r in self.until(ripe)["ranks"] if r["pid"] != first.pid]))
        rng.choice([second.kill, second.kill, second.suspend])()
        return [first, second]

    def migrate(self, rng):
        """Skew the load until experts are on their way. The answer comes when they have arrived."""
        pool = ThreadPoolExecutor(1)
        while True:
            self.server.complete([[rng.randrange(256)] * 1500], max_tokens=1)
            answer = pool.submit(self.server.request, "/moray/rebalance", {})
            if self.until(lambda group, answer=answer: group["eplb"]["migrating"] or answer.done())["eplb"][
                "migrating"
            ]:
                pool.shutdown(wait=False)
                return answer

    def survive(self, traffic, fault, rng):
        """The group's status once it is whole again, and the longest gap in a stream on the way."""
        traffic.flows()
        traffic.take_gap()
        victims = fault(rng)
        group = self.whole(without=[victim.pid for victim in victims])
        traffic.flows()
        wait_until(lambda: not any(map(alive, victims)))
        return group, traffic.take_gap()


@pytest.fixture(scope="module")
def deployment(tiny):
    with two_nodes() as worker:
        with serve(tiny(), *FLAGS, "--ray-address", ray.get_runtime_context().gcs_address) as server:
            yield Deployment(server, worker)
        assert_nothing_is_reserved()


@pytest.fixture
def traffic(deployment):
    deployment.whole()
    with deployment.traffic() as running:
        yield running
    running.assert_equals(deployment.expected)


def pids(group):
    return {rank["pid"] for rank in group["ranks"]}


@pytest.mark.parametrize(
    ("fault", "cause"), [pytest.param("kill_rank", "died", marks=pytest.mark.slow), ("freeze_rank", "frozen")]
)
def test_the_survivors_of_a_rank_stay_and_it_is_named(deployment, traffic, fault, cause):
    before, meanwhile = deployment.whole(), {}

    def strike(rng):
        victims = getattr(deployment, fault)(rng)
        meanwhile.update(deployment.until(lambda group: group["lost_ranks"]))
        return victims

    after, _ = deployment.survive(traffic, strike, random.Random(cause))
    (lost,) = [rank["rank"] for rank in before["ranks"] if rank["pid"] not in pids(after)]
    assert (before["lost_ranks"], meanwhile["lost_ranks"], after["lost_ranks"]) == ([], [lost], [])
    assert (after["last_fault"]["rank"], after["last_fault"]["cause"]) == (lost, cause)
    assert after["eplb"]["placement"] == before["eplb"]["placement"] and after["ranks"][lost]["experts_from_peers"]
    step, phase = after["last_fault"]["step"], after["last_fault"]["phase"]
    assert step > 0 and after["last_failure"].endswith(f"last seen in step {step}, phase {phase}")
    wait_until(lambda: after["last_failure"] in deployment.server.log.read_text())
    assert "on 2 of 3 ranks" in deployment.server.log.read_text()
    assert deployment.metric("moray_rank_faults_total", rank=str(lost), cause=cause, phase=phase) == 1
    assert deployment.metric("moray_last_fault_step") == step


def test_the_log_and_the_metrics_explain_a_400_a_429_a_slow_request_and_a_lost_rank(deployment):
    server, client = deployment.server, Client(deployment.server.url)

    def explain(request_id, **body):
        status = client.send(COMPLETIONS, body, {"X-Request-Id": request_id}).status
        wait_until(lambda: deployment.metric("moray_http_requests_total", handler=COMPLETIONS, status=str(status)))
        line, *copies = server.logged(id=request_id, status=status)
        assert all(copy == line for copy in copies)  # the nodes share a folder of logs, and each forwards all of it
        return line

    bad = explain("bad", prompt=[1], temperature=-1)
    assert (bad["status"], bad["error"], bad["param"]) == (400, "invalid_request", "temperature")

    slow = explain("slow", prompt=[3, 1, 4] * 600, max_tokens=1)
    assert max(["queue", "prefill", "decode"], key=slow.get) == "prefill"
    assert (slow["prompt_tokens"], slow["cached_tokens"]) == (1800, 0)
    long_prompts = ("moray_request_prefill_kv_computed_tokens_bucket", "2000.0", "1000.0")
    wait_until(lambda: len({deployment.metric(long_prompts[0], le=bound) for bound in long_prompts[1:]}) == 2)

    crowd = {"prompt": [[1]] * 8, "n": 128, "max_tokens": 2000, "ignore_eos": True}
    with client.open(COMPLETIONS, stream=True, **crowd):
        wait_until(lambda: deployment.metric("moray_num_requests_waiting") > 200)
        full = explain("full", **crowd)
        assert (full["status"], full["error"]) == (429, "queue_full")
        wait_until(lambda: any(line["waiting"] > 200 for line in server.logged(message="stats")))
    server.logged(status=499, finish="abort")

    if not deployment.metric("moray_rank_faults_total"):  # the test before has left one, if it ran
        with deployment.traffic() as traffic:
            deployment.survive(traffic, deployment.kill_rank, random.Random(0))
    events = [line["message"] for line in server.logged(source="controller", level="WARNING")]
    lost = next(message.split()[1] for message in events if message.startswith("rank "))
    assert deployment.metric("moray_rank_faults_total", rank=lost) and any("serves again" in one for one in events)
    assert any(line.get("rank_losses") for line in server.logged(message="request", status=200))


def test_streams_outlive_a_kill_during_a_migration_and_another_during_the_recovery(deployment, traffic):
    def twice(rng):
        deployment.migrate(rng)
        return deployment.during_recovery(rng)

    deployment.survive(traffic, twice, random.Random(1))


@pytest.mark.slow
def test_streams_outlive_the_worker_node(deployment, traffic):
    deployment.survive(traffic, deployment.kill_node, random.Random(1))


def test_resizing_fails_no_request_and_a_new_controller_adopts_the_ranks_and_their_placement(deployment, traffic):
    first, rng = pids(deployment.whole()), random.Random(0)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        deployment.scale(99)
    assert refusal.value.code == 409 and b"more ranks than" in refusal.value.read()
    for size in (2, 4, 1, 2):
        traffic.flows()
        traffic.take_gap()
        began = time.monotonic()
        deployment.scale(size)
        took, group = time.monotonic() - began, deployment.until(bool)
        assert [rank["state"] for rank in group["ranks"]] == ["serving"] * size and pids(group) & first
        wait_until(lambda size=size: ray.available_resources().get("CPU", 0) == 4 - size)
        traffic.flows()
        print(f"to {size} ranks in {took:.1f} s, with a longest gap of {traffic.take_gap():.2f} s")
    deployment.migrate(rng).result()
    placement = deployment.whole()["eplb"]["placement"]
    time.sleep(1.5)
    events = ("not resized to 99", "resizing from 2 to 4", "resized to 4", "rebalanced")
    wait_until(lambda: all(event in deployment.server.log.read_text() for event in events))
    before = pids(deployment.whole())
    group, gap = deployment.survive(traffic, deployment.kill_controller, rng)
    print(f"a new controller, with a longest gap of {gap:.2f} s")
    assert (group["size"], group["eplb"]["placement"]) == (2, placement)
    assert (pids(group), group["restarts"], group["last_failure"]) == (before, 0, None)
    assert deployment.migrate(rng).result()["groups"][0]["moves"]


def test_a_lost_ingress_frees_its_streams_caches_and_comes_back(deployment):
    client, before = Client(deployment.server.url), pids(deployment.whole())
    with client.open(COMPLETIONS, prompt=[1], max_tokens=2000, n=100, ignore_eos=True, stream=True):
        deployment.until(lambda group: any(rank["kv_usage"] for rank in group["ranks"]))
        replica("ingress").kill()

        def ranks():
            with suppress(OSError):
                return deployment.server.ranks()

        wait_until(ranks, PATIENCE)
        wait_until(lambda: not any(rank["kv_usage"] or rank["waiting"] for rank in ranks()), 15)
    assert pids(deployment.whole()) == before
    assert read_stream(deployment.server.url, deployment.requests[0]) == deployment.expected[0]


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_fifty_faults(deployment, traffic):
    rng, gaps = random.Random(7), defaultdict(list)
    faults = ["kill_rank"] * 12 + ["freeze_rank"] * 8 + ["kill_controller", "kill_node"] * 6
    faults += ["during_migration"] * 8 + ["during_recovery"] * 10
    rng.shuffle(faults)
    deployment.scale(3)
    for number, fault in enumerate(faults, 1):
        gaps[fault].append(deployment.survive(traffic, getattr(deployment, fault), rng)[1])
        print(f"{number}. {fault}: {gaps[fault][-1]:.2f} s; {traffic.finished} requests so far", flush=True)
    for fault, seen in gaps.items():
        print(f"{fault} x {len(seen)}: longest gap {median(seen):.1f} s in the median, {max(seen):.1f} s at most")
