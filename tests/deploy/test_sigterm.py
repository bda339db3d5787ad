import psutil

from tests.api.stage import Client
from tests.deploy.streams import assert_drains
from tests.server import serve


def test_moray_serve_lets_open_streams_finish(tiny):
    with serve(tiny("granite"), "--kv-cache-memory-bytes", 1 << 24, "--step-timeout", 600) as server:
        rank = psutil.Process(server.ranks()[0]["pid"])
        assert_drains(Client(server.url), rank, lambda: server.process.terminate() or server.process)
