"""Two ranks on one card: a lost rank under each kind of transport, and the same bits on one rank and on two."""

import time

import psutil
import pytest

from moray.moe.table import TRANSPORTS
from tests.faults.traffic import Traffic, bodies, read_stream
from tests.hardware import need
from tests.server import serve, wait_until

pytestmark = pytest.mark.gpu
FLAGS = ["--device", "cuda", "-dp", 2, "--gpus-per-rank", 0.5, "--kv-cache-memory-bytes", 1 << 28]
FLAGS += ["--max-num-seqs", 8, "--max-num-batched-tokens", 256, "--step-timeout", 10]


@pytest.mark.parametrize(
    ("transport", "deterministic", "fault"),
    [
        ("alltoall", False, "kill"),
        ("alltoall", True, "kill"),
        ("deepep_low_latency", True, "kill"),
        ("naive", False, "suspend"),
    ],
)
def test_a_lost_rank_fails_no_stream(tiny, transport, deterministic, fault):
    need(TRANSPORTS[transport])
    requests, began = bodies(6, (60, 80)), time.monotonic()
    flags = [*FLAGS, "--all2all-backend", transport, *["--deterministic"] * deterministic]

    def group():
        return server.request("/moray/status")["groups"][0]

    def say(what):
        print(f"{time.monotonic() - began:.0f} s, {transport}, {deterministic=}: {what}", flush=True)

    with serve(tiny("qwen3_fp8" if deterministic else "gpt_oss"), *flags) as server:
        before, graphs = [rank["pid"] for rank in server.ranks()], group()["graphs"]
        assert graphs
        with Traffic(server.url, requests, 6) as traffic:
            wait_until(lambda: len(traffic.replies) == len(requests) or traffic.errors)
            expected = {index: replies[0] for index, replies in traffic.replies.items()}
            say(f"{graphs} graphs; undisturbed, the longest gap is {traffic.take_gap():.2f} s")
            traffic.flows()
            getattr(psutil.Process(before[1]), fault)()
            wait_until(lambda: group()["restarts"], 180)
            traffic.flows()
            say(f"the pause at the loss is {traffic.take_gap():.2f} s, and {group()['transport']} serves")
            wait_until(lambda: [rank["state"] for rank in server.ranks()] == ["serving"] * 2, 180)
            traffic.flows()
            say(f"the pause at the return is {traffic.take_gap():.2f} s")
        assert (server.ranks()[0]["pid"] == before[0]) == (transport != "deepep_low_latency") and group()[
            "graphs"
        ] == graphs
        assert [entry["rank"] for entry in group()["faults"]] == [1]
        if deterministic:
            traffic.assert_equals(expected)
            say(f"all {traffic.finished} replies equal the undisturbed ones")
        if deterministic and transport == "alltoall":
            server.request("/scale_elastic_ep", {"new_data_parallel_size": 1})
            assert {index: read_stream(server.url, body) for index, body in enumerate(requests)} == expected
            say("one rank gives the same logprobs")
