"""Two ranks on one card: a lost rank under each kind of transport, and the same bits on one rank and on two."""

import os
import time

import psutil
import pytest

from moray.bench import synth
from moray.moe.table import TRANSPORTS
from tests.checkpoints import random_prompt
from tests.faults.traffic import Traffic, bodies, read_stream
from tests.hardware import need
from tests.server import serve, wait_until

pytestmark = pytest.mark.gpu
TWO_RANKS = ["--device", "cuda", "-dp", 2, "--gpus-per-rank", 0.5]
SMALL = ["--kv-cache-memory-bytes", 1 << 28, "--max-num-seqs", 8, "--max-num-batched-tokens", 256, "--step-timeout", 20]
FOUR = ["nvshmem", "alltoall", "deepep_low_latency", "deepep_high_throughput"]
PATIENCE = 300


class Losses:
    def __init__(self, server, traffic, transport):
        self.server, self.traffic, self.transport = server, traffic, transport
        self.began, self.by_standby = time.monotonic(), not TRANSPORTS[transport].reopens

    @property
    def group(self):
        return self.server.request("/moray/status")["groups"][0]

    def say(self, what):
        print(f"{time.monotonic() - self.began:.0f} s, {self.transport}: {what}", flush=True)

    def settle(self):
        wait_until(lambda: not self.by_standby or all(rank["standby_pid"] for rank in self.server.ranks()), PATIENCE)
        self.traffic.flows()
        self.say(f"undisturbed, the longest gap is {self.traffic.take_gap():.2f} s")

    def lose(self, rank, fault="kill"):
        before = self.group
        self.survivor, self.lost = before["ranks"][1 - rank], rank
        self.traffic.take_gap()
        getattr(psutil.Process(before["ranks"][rank]["pid"]), fault)()
        wait_until(lambda: self.group["restarts"] > before["restarts"], PATIENCE)
        self._report(f"at the loss of rank {rank}")

    def regain(self):
        wait_until(lambda: [rank["state"] for rank in self.server.ranks()] == ["serving"] * 2, PATIENCE)
        group = self._report("at the return")
        assert group["ranks"][1 - self.lost]["pid"] == self.survivor["standby_pid" if self.by_standby else "pid"]
        assert group["transport"] == self.transport and group["ranks"][self.lost]["experts_from_peers"]

    def _report(self, when):
        group = self.group
        self.traffic.flows()
        gap, cache = self.traffic.take_gap(), group["kv_cache_tokens"]
        self.say(f"the pause {when} is {gap:.2f} s; {group['transport']}, {cache} tokens, {group['forming_seconds']}")
        return group


@pytest.mark.parametrize(
    ("transport", "deterministic", "fault"),
    [
        ("alltoall", True, "kill"),
        ("nvshmem", True, "kill"),
        ("deepep_low_latency", True, "kill"),
        ("deepep_high_throughput", False, "kill"),
        ("naive", False, "suspend"),
        ("nvshmem", False, "suspend"),
    ],
)
def test_a_lost_rank_fails_no_stream(tiny, transport, deterministic, fault):
    need(TRANSPORTS[transport])
    requests = bodies(6, (60, 80))
    flags = [*TWO_RANKS, *SMALL, "--all2all-backend", transport, *["--deterministic"] * deterministic]
    with serve(tiny("qwen3_fp8" if deterministic else "gpt_oss"), *flags) as server:
        with Traffic(server.url, requests, 6) as traffic:
            losses = Losses(server, traffic, transport)
            wait_until(lambda: len(traffic.replies) == len(requests) or traffic.errors, PATIENCE)
            expected = {index: replies[0] for index, replies in traffic.replies.items()}
            losses.settle()
            losses.lose(1, fault)
            losses.regain()
        assert [entry["rank"] for entry in losses.group["faults"]] == [1]
        if deterministic:
            traffic.assert_equals(expected)
            losses.say(f"all {traffic.finished} replies equal the undisturbed ones")
        if deterministic and transport == "alltoall":
            server.request("/scale_elastic_ep", {"new_data_parallel_size": 1})
            assert {index: read_stream(server.url, body) for index, body in enumerate(requests)} == expected


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    synth.write_checkpoint("gpt-oss-20b", folder := tmp_path_factory.mktemp("full") / "gpt-oss-20b", "fp8", None)
    return folder


def long_streams(count=32):
    return [
        {"prompt": random_prompt(512, seed, 100_000), "max_tokens": 200 + 10 * seed, "ignore_eos": True}
        for seed in range(count)
    ]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("transport", FOUR)
def test_the_pauses_of_full_size_gpt_oss(gpt_oss, transport):
    """With default memory flags it needs the card alone. MORAY_TEST_FLAGS adds others."""
    need(TRANSPORTS[transport])
    flags = [*TWO_RANKS, "--skip-tokenizer-init", "--all2all-backend", transport]
    flags += os.environ.get("MORAY_TEST_FLAGS", "").split()
    with serve(gpt_oss, *flags) as server, Traffic(server.url, long_streams(), 32, keep=False) as traffic:
        losses = Losses(server, traffic, transport)
        for rank in (0, 1):
            losses.settle()
            losses.lose(rank)
            losses.regain()
        losses.say(f"{traffic.finished} replies have ended well")
        traffic.hang_up()
