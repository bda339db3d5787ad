"""What a step of 64 ranks costs the ingress. It prints its figures under `-s`."""

import time
from types import SimpleNamespace

import pytest
import ray

from moray.actors.cluster.connection import connect
from moray.config.engine import EngineConfig
from tests.api.scripted import Handle, ScriptedRank
from tests.api.stage import COMPLETIONS, finish_reading, joined

pytestmark = pytest.mark.slow
RANKS, STEP_SECONDS, FEW, MANY = 64, 0.25, 4, 28


class ScriptedRanks:
    """All in one actor. They step slowly enough for every step to be a report of its own."""

    def __init__(self):
        self.ranks = [ScriptedRank(lambda request, output: 97, STEP_SECONDS) for _ in range(RANKS)]

    async def call(self, rank, name, *arguments):
        return await getattr(self.ranks[rank], name)(*arguments)


class RemoteRank:
    def __init__(self, actor, rank):
        self._actor, self._rank = actor, rank

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *arguments: self._actor.call.remote(self._rank, name, *arguments))


def other_threads_seconds():
    """The test's own thread is the clients."""
    return time.process_time() - time.thread_time()


def cpu_seconds(stage, streams, tokens):
    began = other_threads_seconds()
    connections = [stage.open(COMPLETIONS, prompt="x", max_tokens=tokens, stream=True) for _ in range(streams)]
    time.sleep(tokens * STEP_SECONDS)
    for connection in connections:
        assert joined(finish_reading(connection).chunks)["choices"][0]["text"] == "a" * tokens
    return other_threads_seconds() - began


def test_the_cost_of_a_step(stage_of):
    with connect(EngineConfig(model="none")):
        actor = ray.remote(ScriptedRanks).remote()
        stage = stage_of(ranks=RANKS, data_parallel_size=RANKS)
        ways = {
            "through Ray": {rank: RemoteRank(actor, rank) for rank in range(RANKS)},
            "in the process": {rank: Handle(ScriptedRank(lambda *_: 97, STEP_SECONDS)) for rank in range(RANKS)},
        }
        for way, handles in ways.items():
            stage.on_loop(stage.controller.publish, ranks=handles)
            cpu_seconds(stage, RANKS, 2)
            for each in (1, 8):
                few, many = (cpu_seconds(stage, each * RANKS, tokens) for tokens in (FEW, MANY))
                print(f"{way}, {each} streams a rank: {1000 * (many - few) / (MANY - FEW):.1f} ms of CPU a step")
