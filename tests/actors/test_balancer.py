"""The balancer over real engines, whose handles are stand-ins for Ray's."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from moray.actors import balancer as module
from moray.actors.balancer import Balancer
from moray.config.engine import EngineConfig
from moray.engine.inbox import ProposeMigration, ReadExpertLoad, ReadMoverState
from moray.errors import MorayError
from moray.metrics.eplb import EplbMetrics
from tests.engine.experts.test_mover import corrupt
from tests.eplb.shuffler import state_of
from tests.ranks import Engines, request

SKEWED = [7] * 300  # the same token takes the same experts
LOPSIDED = np.array([[[0, 1, 2, 3, 4, 5, 6], [7, -1, -1, -1, -1, -1, -1]]] * 2)


@asynccontextmanager
async def balanced(folder, monkeypatch, *, after=None, enabled=True, **eplb):
    monkeypatch.setattr(module, "SAMPLE_SECONDS", 0.02)
    flags, lock = {"enable_eplb": enabled, "eplb_config": eplb}, threading.Lock()

    def ask(function, *arguments):
        def locked():
            with lock:
                return function(*arguments)

        return asyncio.to_thread(locked)

    def handle(rank):
        def method(query):
            return SimpleNamespace(remote=partial(ask, partial(group.ask, query, rank=rank)))

        return SimpleNamespace(
            read_expert_load=method(ReadExpertLoad),
            read_mover_state=method(ReadMoverState),
            propose_migration=method(ProposeMigration),
        )

    with Engines(folder, 2, after=after, placement=LOPSIDED, **flags) as group:
        balancer = Balancer(EngineConfig.parse({"model": "any"} | flags), None)
        balancer.attach(group.info.placement, {2 + rank: (handle(rank), "node") for rank in range(2)})
        task = asyncio.create_task(balancer.run())
        try:
            yield balancer, group, ask
        finally:
            task.cancel()
            await ask(lambda: None)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def metric(balancer, name, **labels):
    registry = CollectorRegistry()
    registry.register(EplbMetrics([None, balancer.status()]))
    return registry.get_sample_value(f"moray_eplb_{name}", {"group": "1"} | labels)


@pytest.mark.parametrize("enabled", [True, False])
def test_it_plans_after_the_interval_and_only_if_enabled(tiny, monkeypatch, enabled):
    async def main():
        async with balanced(tiny(), monkeypatch, enabled=enabled, step_interval=40) as (balancer, group, ask):
            assert balancer.status()["balance"] is metric(balancer, "balance") is None
            await ask(group.generate, [request(SKEWED, 10)])
            await until(lambda: np.sum(balancer.status()["expert_load"]) == 309 * 2 * 2)
            status = balancer.status()
            assert balancer.version == 0
            assert metric(balancer, "balance") == status["balance"] < 0.8
            assert metric(balancer, "rank_load", rank="3") == sum(load[7] for load in status["expert_load"])
            assert metric(balancer, "expert_load", layer="1", place="1") == max(status["expert_load"][1])
            assert metric(balancer, "expert_id", layer="1", place="1") == np.argmax(status["expert_load"][1])

            await ask(group.generate, [request([1], 40)])
            if not enabled:
                await asyncio.sleep(0.3)
                assert (await ask(state_of, group)).staging == balancer.version == 0
                return
            await until(lambda: metric(balancer, "rebalances_total"))
            state = await ask(state_of, group, 1)
            assert np.array_equal(balancer.placement, state.table) and balancer.version == state.version > 0
            assert metric(balancer, "moves_total") == state.moves
            assert metric(balancer, "bytes_total") == state.bytes
            assert balancer.status()["expected_balance"] > 0.95

    asyncio.run(main())


def test_a_corrupt_transfer_is_reported_counted_and_tried_again(tiny, monkeypatch):
    async def main():
        async with balanced(tiny(), monkeypatch, after=corrupt) as (balancer, group, ask):
            assert (await balancer.rebalance())["moves"] == 0, "there is no load to plan from"
            await ask(group.generate, [request(SKEWED, 2)])
            with pytest.raises(MorayError, match=r"ranks 2 to 3 gave up .* wrong checksum.* placement version 0"):
                await balancer.rebalance()
            assert metric(balancer, "failures_total", reason="corrupt") == 1
            await ask(group.call, lambda engine: setattr(engine, "faulty", False), 1)
            await until(lambda: metric(balancer, "rebalances_total"))
            assert balancer.version > 0 and metric(balancer, "migrating") == 0

    asyncio.run(main())


def test_requests_share_a_plan_and_end_with_the_group(tiny, monkeypatch):
    async def main():
        async with balanced(tiny(), monkeypatch) as (balancer, group, ask):
            await ask(group.generate, [request(SKEWED, 2)])
            impatient, *others = [asyncio.create_task(balancer.rebalance()) for _ in range(3)]
            await asyncio.sleep(0)
            impatient.cancel()
            first, second = await asyncio.gather(*others)
            assert first == second and first["balance_after"] > first["balance_before"] + 0.2
            assert (await balancer.rebalance())["moves"] == 0
        waiting = asyncio.create_task(balancer.rebalance())
        await asyncio.sleep(0)
        balancer.detach()
        with pytest.raises(MorayError, match="stopped serving"):
            await waiting

    asyncio.run(main())
