"""The pause that a lost rank causes on real weights."""

import psutil
import pytest

from tests.faults.traffic import Traffic
from tests.server import serve, wait_until

PROMPTS = ["The capital of France is", "def is_prime(n):", "Once upon a time", "Water boils at"]


@pytest.mark.granite
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_stream_waits_five_seconds_after_either_rank_is_killed(granite):
    requests = [{"prompt": text, "max_tokens": 32, "temperature": 0, "ignore_eos": True} for text in PROMPTS]
    gaps = []
    with serve(granite, "-dp", 2) as server, Traffic(server.url, requests, 4) as traffic:
        wait_until(lambda: len(traffic.replies) == len(requests), 300)
        print(f"undisturbed, the longest gap is {traffic.take_gap():.2f} s")
        for rank in (0, 1):
            traffic.flows(8)
            before = [entry["pid"] for entry in server.ranks()]
            # A rank that has just returned is idle until a stream ends elsewhere.
            wait_until(lambda: all(entry["running"] for entry in server.ranks()), 120)
            psutil.Process(before[rank]).kill()
            traffic.flows(3)
            takeover = traffic.take_gap()
            wait_until(lambda: [entry["state"] for entry in server.ranks()] == ["serving"] * 2, 600, 0.5)
            traffic.flows(3)
            gaps += [takeover, traffic.take_gap()]
            print(f"rank {rank}: {gaps[-2]:.2f} s at the loss, {gaps[-1]:.2f} s at the return; {psutil.getloadavg()}")
            assert server.ranks()[1 - rank]["pid"] == before[1 - rank]
    assert all(len(replies) == 1 for replies in traffic.replies.values())
    assert max(gaps) < 5
