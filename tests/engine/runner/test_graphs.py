"""The graph pools, over a stand-in for CUDA's capture."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from moray.comm.group import PeerLost
from moray.engine.runner.graphs import GraphPool
from moray.engine.setup.lazy_graphs import LazyGraphPool


@pytest.fixture
def capturing(monkeypatch):
    """The graphs whose capture has begun and not ended."""
    open_graphs = []

    class Graph:
        replay = Mock()

        def capture_begin(self, *_, **__):
            open_graphs.append(self)

        def capture_end(self):
            open_graphs.remove(self)

    for name in ("graph_pool_handle", "Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 40, 1 << 40))
    return open_graphs


@pytest.mark.parametrize("earlier_graphs", [0, 1])
@pytest.mark.parametrize("make_pool", [GraphPool, LazyGraphPool])
def test_a_peer_that_is_lost_during_a_capture_leaves_no_stream_capturing(capturing, make_pool, earlier_graphs):
    def step():
        if capturing:
            raise PeerLost("the group was called off")

    pool = make_pool()
    for _ in range(earlier_graphs):
        pool.capture(lambda: None)
    with pytest.raises(PeerLost):
        pool.capture(step)()
    assert not capturing
