"""Ten minutes of streams, a third of which hang up early."""

import time

import psutil
import pytest

from tests.faults.traffic import Traffic, bodies
from tests.server import serve, wait_until

MINUTES = 10


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_memory_is_flat_and_the_caches_empty_in_the_end(tiny):
    with serve(tiny(), "-dp", 2, "--kv-cache-memory-bytes", 1 << 23) as server:
        processes, sizes = [psutil.Process(server.process.pid), *server.descendants()], []
        with Traffic(server.url, bodies(2000), 8, cancelled=1 / 3, keep=False) as traffic:
            for _ in range(MINUTES):
                time.sleep(60)
                sizes.append([process.memory_full_info().uss >> 20 for process in processes])
        wait_until(
            lambda: not any(rank["kv_usage"] or rank["running"] or rank["waiting"] for rank in server.ranks()), 5
        )
        for process, series in zip(processes, zip(*sizes, strict=True), strict=True):
            print(f"{process.name()}: {series} MiB")
        print(f"{traffic.finished} requests finished and {traffic.hung_up} hung up; in all {list(map(sum, sizes))} MiB")
        assert traffic.finished and traffic.hung_up and not server.request("/moray/status")["groups"][0]["restarts"]
    assert sum(sizes[-1]) < 1.02 * sum(sizes[2])
