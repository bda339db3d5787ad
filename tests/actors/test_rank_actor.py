"""What a rank sets up in its process before it imports torch."""

import os
import sys

import pytest

from moray.actors.rank.process import RankProcess
from moray.config.engine import EngineConfig


@pytest.mark.parametrize(
    ("device", "given", "expected"), [("cuda", None, "PASSIVE"), ("cuda", "ACTIVE", "ACTIVE"), ("cpu", None, None)]
)
def test_a_gpu_ranks_threads_sleep_unless_the_user_says_otherwise(monkeypatch, device, given, expected):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": given} if given else {})
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    RankProcess(EngineConfig(model="unused", device=device))
    assert os.environ.get("OMP_WAIT_POLICY") == expected
