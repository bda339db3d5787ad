"""When a silent rank counts as frozen."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from moray.actors import rank_handle, silence
from moray.actors.rank_handle import RankHandle, SpawnedActor
from moray.actors.silence import SilenceLimit
from moray.config.engine import EngineConfig
from moray.messages.status import Heartbeat, Totals
from tests.api.scripted import Handle


def stepping(steps, seconds):
    return Heartbeat("forward", 0, totals=Totals(steps=steps, step_seconds=seconds), stepping=True)


@pytest.mark.parametrize(
    ("step", "late", "expected"), [(0.01, 0, 10), (3, 0, 30), (0.01, 2, 20), (50, 0, 120)], ids=str
)
def test_the_limit_follows_steps_and_late_heartbeats_for_some_minutes(step, late, expected):
    limit = SilenceLimit(120)
    limit.observe(stepping(0, 0), 0)
    limit.observe(stepping(2, 2 * step), late)
    assert limit.seconds == expected
    for _ in range(silence.REMEMBERED_HEARTBEATS):
        limit.observe(stepping(2, 2 * step), 0)
    assert limit.seconds == 10
    limit.observe(Heartbeat("compiling", 0), 0)
    assert limit.seconds == 120


@pytest.mark.parametrize("excuse", [None, "a profile", "the controller's own pause"])
def test_a_silent_rank_is_given_up_long_before_the_step_timeout_unless_it_has_an_excuse(monkeypatch, excuse):
    monkeypatch.setattr(rank_handle, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(silence, "LEAST_SILENCE_SECONDS", 0.1)

    async def main():
        answers, faults, calls = asyncio.Queue(), [], []

        async def heartbeat(wait):
            calls.append(wait)
            return await answers.get()

        def rank_lost(rank, fault, what):
            faults.append(fault.cause)
            rank.kill()

        actor = SpawnedActor(Handle(SimpleNamespace(heartbeat=heartbeat)), None, None)
        config = EngineConfig(model="none", step_timeout=3600)
        rank = RankHandle(0, actor, config, SimpleNamespace(rank_lost=rank_lost))
        rank.inventory, rank.profiling = "loaded", excuse == "a profile"
        answers.put_nowait(stepping(0, 0))
        while len(calls) < 2:
            await asyncio.sleep(0)
        if excuse == "a profile":
            for _ in range(30):
                await asyncio.sleep(0.01)
        elif excuse:
            time.sleep(0.3)
            await asyncio.sleep(0.001)
        answers.put_nowait(stepping(0, 0)) if excuse else None
        while len(calls) < 3 and not faults:
            await asyncio.sleep(0)
        assert faults == ([] if excuse else ["frozen"])

    asyncio.run(main())
