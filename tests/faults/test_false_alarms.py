"""An hour of mixed load on a busy host, in which no healthy rank may be taken for a frozen one."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import pytest

from tests.checkpoints import random_prompt, write_tiny
from tests.faults.traffic import bodies, read_stream
from tests.server import serve

MINUTES = 60
CONTEXT = 8192
HOGS = int(os.environ.get("MORAY_TEST_HOGS", 3 * len(os.sched_getaffinity(0))))
"""Processes that spin beside the server. On a host that is busy already, set it to 0."""


@contextmanager
def hogs(number):
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(number)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def longest_wait(url, body):
    times = [time.monotonic()]
    assert read_stream(url, body, lambda: times.append(time.monotonic()))
    return max(later - earlier for earlier, later in pairwise(times))


@pytest.mark.slow
@pytest.mark.timeout(MINUTES * 60 + 1200)
def test_no_healthy_rank_is_replaced(tmp_path):
    """Each minute has a burst of requests and a lull, so that the limit of silence follows fast steps and slow ones."""
    folder = write_tiny(tmp_path / "model", max_position_embeddings=CONTEXT)
    rng, short = random.Random(0), bodies(60, (20, 60))
    flags = ["-dp", 2, "--kv-cache-memory-bytes", 1 << 26, "--max-num-batched-tokens", CONTEXT]
    with serve(folder, *flags, patience=900) as server, ThreadPoolExecutor(8) as pool:
        ranks, began = [rank["pid"] for rank in server.ranks()], time.monotonic()
        for minute in range(MINUTES):
            burst = rng.sample(short, 4)
            if minute % 7 < 4:  # the other minutes have short steps only
                prompt = random_prompt(rng.randint(CONTEXT // 2, CONTEXT - 64), minute, vocab=128)
                burst.append({"prompt": prompt, "max_tokens": 8, "ignore_eos": True})
            with hogs(HOGS if minute % 3 else 0):
                wait = max(pool.map(lambda body: longest_wait(server.url, body), burst))
                time.sleep(max(began + 60 * (minute + 1) - time.monotonic(), 0))
            [group] = server.request("/moray/status")["groups"]
            print(f"minute {minute + 1}: load {os.getloadavg()[0]:.1f}, longest wait {wait:.1f} s", flush=True)
            assert not group["faults"] and not group["restarts"], group["last_failure"]
        assert [rank["pid"] for rank in server.ranks()] == ranks
