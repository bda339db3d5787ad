"""The private Ray."""

import pytest
import ray

from moray import MorayError
from moray.actors.cluster.connection import connect
from moray.config.engine import EngineConfig
from tests.server import slow_first_agent

CONFIG = EngineConfig(model="unused")


@pytest.mark.slow
def test_it_starts_again_when_its_agent_was_too_slow(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(slow_first_agent(tmp_path / "slept"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with connect(CONFIG):
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert (tmp_path / "slept").exists()


@pytest.mark.parametrize(
    ("said", "raised", "tries"),
    [("The current node timed out during startup.", MorayError, 3), ("Something else.", ValueError, 1)],
)
def test_only_a_start_that_timed_out_is_tried_again_and_not_for_ever(monkeypatch, said, raised, tries):
    calls = []

    def init(*_, **__):
        calls.append(said)
        raise ValueError(said)

    monkeypatch.setattr("ray.init", init)
    with pytest.raises(raised), connect(CONFIG):
        pass
    assert len(calls) == tries
