"""A request that ends every rank that computes it, among others that do not."""

import json
import os
import urllib.error

import pytest

from tests.faults.traffic import Traffic, bodies, read_stream
from tests.server import serve, wait_until

DEADLY = [7, 7, 7, 1, 2, 3, 7, 7, 7]
TRAP = f"""
import os, sys
from importlib.machinery import PathFinder

class Trap:
    def find_spec(self, name, path, target=None):
        if name != "moray.engine.runner.runner":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_arm(module):
            load(module)
            forward = module.Runner.forward

            def crash_or_forward(self, chunks, *rest):
                if any(list(chunk.sequence.request.tokens) == {DEADLY} for chunk in chunks):
                    os._exit(1)
                return forward(self, chunks, *rest)

            module.Runner.forward = crash_or_forward

        spec.loader.exec_module = load_and_arm
        return spec

sys.meta_path.insert(0, Trap())
"""


@pytest.mark.slow
def test_it_alone_is_failed(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(TRAP)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    with serve(tiny(), "-dp", 2, "--deterministic", "--kv-cache-memory-bytes", 1 << 25, env=env) as server:
        requests = bodies(6, (30, 60))
        expected = [read_stream(server.url, body) for body in requests]
        with Traffic(server.url, requests, 6) as traffic:
            traffic.flows()
            with pytest.raises(urllib.error.HTTPError) as refusal:
                server.complete(DEADLY)
            assert refusal.value.code == 500
            assert "3 times while this request ran alone" in json.load(refusal.value)["error"]["message"]
            traffic.flows()
        traffic.assert_equals(expected)
        wait_until(lambda: [rank["state"] for rank in server.ranks()] == ["serving"] * 2, 120)
