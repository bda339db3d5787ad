"""Seeded faults on three nodes, with two expert groups and two ingress replicas, and last of all during a drain."""

import random
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import psutil
import pytest
import ray

from tests.faults.nodes import Worker, assert_nothing_is_reserved, living_actors, replica, two_nodes
from tests.faults.traffic import Traffic, bodies, read_stream
from tests.server import alive, serve, wait_until

PATIENCE = 300
POLL_SECONDS = 1  # each poll takes CPU time from the processes that it waits for
FLAGS = ("--deterministic", "--kv-cache-memory-bytes", 1 << 25, "--expert-parallel-size", 2, "--api-server-count", 2)
LAYOUTS = {"TP": ("-dp", 2, "-tp", 2), "DP": ("-dp", 4)}
LONG = {"prompt": [1, 2, 3], "max_tokens": 200, "seed": 1, "ignore_eos": True}


class Victims:
    """Each fault gives the processes that must not serve afterwards."""

    def __init__(self, server, workers, traffic, rng):
        self.server, self.workers, self.traffic, self.rng = server, workers, traffic, rng

    def whole(self, without=()):
        """The four ranks, once they serve."""

        def ranks():
            with suppress(OSError):  # the controller or an ingress replica is away
                found = self.server.request("/moray/status", timeout=20)["groups"]
                serving = [rank for group in found for rank in group["ranks"] if rank["state"] == "serving"]
                return len(serving) == 4 and not {rank["pid"] for rank in serving} & set(without) and serving

        return wait_until(ranks, PATIENCE, POLL_SECONDS)

    def kill_rank(self, signal=signal.SIGKILL):
        victim = psutil.Process(self.rng.choice(self.whole())["pid"])
        victim.send_signal(signal)
        return [victim]

    def freeze_rank(self):
        return self.kill_rank(signal.SIGSTOP)

    def kill_raylet(self):
        ranks = self.whole()
        node = self.rng.choice(sorted({rank["node"] for rank in ranks} & self.workers.keys()))
        victims = [psutil.Process(rank["pid"]) for rank in ranks if rank["node"] == node]
        with self.traffic.resting():
            self.workers[node].restart_after_losing_its_raylet()
        return victims

    def kill_controller(self, signal=signal.SIGKILL):
        before, victim = self.whole(), replica("controller")
        victim.send_signal(signal)
        with self.traffic.resting():
            wait_until(lambda: not alive(victim), PATIENCE)
            assert [rank["pid"] for rank in self.whole()] == [rank["pid"] for rank in before]
        return [victim]

    def freeze_controller(self):
        return self.kill_controller(signal.SIGSTOP)

    def kill_controller_and_rank(self):
        victims = [psutil.Process(self.rng.choice(self.whole())["pid"]), replica("controller")]
        for victim in self.rng.sample(victims, 2):
            victim.kill()
        return victims

    def kill_ingress(self, signal=signal.SIGKILL):
        def replicas():
            return sorted(actor["Pid"] for actor in living_actors() if "#ingress#" in actor["Name"])

        def listening():
            return [pid for pid in replicas() if pid != victim.pid and listens(pid)]

        def listens(pid):
            port = int(self.server.url.rpartition(":")[2])
            return any(one.laddr.port == port for one in psutil.Process(pid).net_connections())

        victim = psutil.Process(self.rng.choice(replicas()))
        with self.traffic.breaking():
            victim.send_signal(signal)
            wait_until(lambda: not alive(victim), PATIENCE)
        with self.traffic.resting():
            wait_until(lambda: len(listening()) == 2, PATIENCE, POLL_SECONDS)
        return [victim]

    def freeze_ingress(self):
        return self.kill_ingress(signal.SIGSTOP)


def drain_through_faults(server, victims):
    expected, begun = read_stream(server.url, LONG), threading.Event()
    struck = [psutil.Process(victims.rng.choice(victims.whole())["pid"]), replica("controller")]
    ranks = [psutil.Process(rank["pid"]) for rank in victims.whole()]
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(read_stream, server.url, LONG, begun.set)
        assert begun.wait(PATIENCE)
        for rank in ranks:  # so that the stream is still open
            rank.suspend()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping on SIGTERM" in server.log.read_text())
        for victim in struck:
            victim.kill()
        for rank in set(ranks) - set(struck):
            with suppress(psutil.NoSuchProcess):  # it has gone with its TP group
                rank.resume()
        assert stream.result() == expected
    assert server.process.wait(PATIENCE) == 0
    wait_until(lambda: not any(map(alive, ranks)))


def survive(folder, layout, faults, seed, *flags):
    rng, gaps, requests = random.Random(seed), defaultdict(list), bodies(12, (20, 40))
    with two_nodes() as first:
        second = Worker("127.0.0.3")
        second.start()
        try:
            address = ray.get_runtime_context().gcs_address
            with serve(folder, *FLAGS, *LAYOUTS[layout], *flags, "--ray-address", address) as server:
                with ThreadPoolExecutor(12) as pool:
                    expected = list(pool.map(lambda body: read_stream(server.url, body), requests))
                with Traffic(server.url, requests, 6) as traffic:
                    victims = Victims(server, {worker.address: worker for worker in (first, second)}, traffic, rng)
                    for number, fault in enumerate(rng.sample(faults, len(faults)), 1):
                        traffic.flows()
                        traffic.take_gap()
                        gone = getattr(victims, fault)()
                        with traffic.resting():
                            victims.whole(without=[process.pid for process in gone])
                        traffic.flows()
                        gaps[fault].append(traffic.take_gap())
                        print(f"{number}. {fault}: {gaps[fault][-1]:.2f} s; {traffic.finished} requests", flush=True)
                traffic.assert_equals(expected)
                drain_through_faults(server, victims)
            assert_nothing_is_reserved(cpus=6)
            wait_until(lambda: not living_actors())
        finally:
            second.kill()
    for fault, seen in gaps.items():
        print(f"{fault} x {len(seen)}: longest gap {median(seen):.1f} s in the median, {max(seen):.1f} s at most")


def test_a_few_faults(tiny):
    survive(tiny(), "TP", ["kill_raylet", "kill_controller", "kill_ingress"], seed=0)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_five_hundred_faults(tiny, layout, seed):
    """Twenty parts that stand alone, such as `-k TP-3`. Each has 23 faults, and two more in its drain.

    A freeze mostly waits for its timeout, so run `-k TP-` and `-k DP-` side by side, each under tests.isolated.
    """
    kills = {"rank": 8, "controller": 4, "ingress": 4, "raylet": 3, "controller_and_rank": 1}
    faults = [f"kill_{victim}" for victim, times in kills.items() for _ in range(times)]
    faults += ["freeze_rank", "freeze_controller", "freeze_ingress"]
    survive(tiny(), layout, faults, seed, "--step-timeout", 10)
