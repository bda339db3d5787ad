"""The controller on a Ray of two nodes, with two CPUs each."""

import asyncio
import gc
import math
import os
import signal
from contextlib import asynccontextmanager

import psutil
import pytest
import ray

from moray import LLM, MorayError, SamplingParams
from moray.actors.autoscaling import demand
from moray.actors.controller import Controller
from moray.config.engine import EngineConfig
from moray.messages.groups import BackendNames
from tests.checkpoints import assert_greedy_matches, edit_tensors, oracle, random_prompt, write_tiny
from tests.faults.nodes import assert_nothing_is_reserved, living_actors, two_nodes
from tests.ranks import Result, request
from tests.server import alive, wait_until


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes():
        yield


@pytest.fixture(autouse=True)
def nothing_stays_reserved():
    yield
    assert_nothing_is_reserved()


async def reach(controller, condition):
    topology = await controller.topology()
    async with asyncio.timeout(240):
        while not condition(topology):
            assert topology.state != "failed", topology.error
            topology = await controller.topology(topology.version)
    return topology


@asynccontextmanager
async def serving(folder, **flags):
    controller = Controller(EngineConfig(model=str(folder), device="cpu", kv_cache_memory_bytes=1 << 25, **flags))
    await controller.start()
    try:
        yield controller, await reach(controller, lambda topology: topology.state == "serving")
    finally:
        await controller.stop()


async def check(rank, folder):
    item, result = request(random_prompt(9)), Result()
    rank.submit.remote("test", [item])
    while not (result and result[-1].finish):
        result += (await rank.poll.remote("test")).outputs
    assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)


async def group_of(controller, index=0):
    return (await controller.status())["groups"][index]


async def pids(controller, index=0):
    return [rank["pid"] for rank in (await group_of(controller, index))["ranks"]]


def test_without_room_the_survivors_wait_and_a_hung_engine_is_named(tiny):
    async def main():
        async with serving(tiny(), data_parallel_size=3, step_timeout=6, max_takeover_bytes=0) as (controller, before):
            nodes, old = [rank["node"] for rank in (await group_of(controller))["ranks"]], await pids(controller)
            assert len(set(nodes)) == 2 and nodes[0] != nodes[2]

            def hang(engine):
                import time

                engine.runner.forward = lambda *_: time.sleep(3600)
                return engine.step

            step = await before.ranks[1].on_engine.remote(hang)
            checked = asyncio.create_task(check(before.ranks[2], tiny()))
            waiting = await reach(controller, lambda topology: len(topology.ranks) == 2)
            assert (waiting.state, waiting.paused) == ("recovering", {0, 2})
            assert len((await reach(controller, lambda topology: topology.state == "serving")).ranks) == 3
            await checked  # it was never submitted again
            assert [was == now for was, now in zip(old, await pids(controller), strict=True)] == [True, False, True]
            fault = {"rank": 1, "cause": "stuck", "step": step, "phase": "forward"}
            assert (await group_of(controller))["last_fault"] == fault

            item, rank = request([1], 2000), before.ranks[0]
            await rank.submit.remote("other", [item])
            assert await rank.isolate.remote("suspect") and not await rank.isolate.remote("second")
            assert (await rank.poll.remote("other")).dropped == [item.id]
            checked = asyncio.create_task(check(rank, tiny()))
            assert not (await asyncio.wait([checked], timeout=0.5))[0]
            await rank.reopen.remote("suspect")
            await checked

            assert min((await controller.topology()).cache_tokens.values()) > 100
            await rank.on_engine.remote(lambda engine: engine.scheduler.resize(4, movable=False))
            await rank.submit.remote("other", [item := request([1] * 100)])
            async with asyncio.timeout(120):
                while (await rank.poll.remote("other")).dropped != [item.id]:  # since it is too long now
                    pass

    asyncio.run(main())


def test_a_group_that_cannot_be_formed_again_and_has_no_standbys_restarts_while_the_other_serves_on(tiny, monkeypatch):
    monkeypatch.setattr(BackendNames, "reformable", False)
    flags = {"data_parallel_size": 2, "expert_parallel_size": 2, "placement_timeout": 600, "enable_standby": False}

    async def main():
        async with serving(tiny(), **flags) as (controller, _):
            with pytest.raises(MorayError, match="does not divide 3 ranks"):
                await controller.scale(3)
            await controller.scale(4)
            groups, old = (await controller.status())["groups"], await pids(controller, 1)
            assert [len({rank["node"] for rank in group["ranks"]}) for group in groups] == [1, 1]
            waiting_for_nodes = asyncio.create_task(controller.scale(6))
            await reach(controller, lambda topology: topology.size == 6)
            os.kill(old[0], signal.SIGKILL)
            with pytest.raises(MorayError, match="its replacement comes first"):
                await waiting_for_nodes
            topology = await reach(controller, lambda topology: list(topology.ranks) == [0, 1])
            assert topology.state == "serving"
            await check(topology.ranks[1], tiny())
            topology = await reach(controller, lambda topology: len(topology.ranks) == 4)
            await check(topology.ranks[3], tiny())
            groups = (await controller.status())["groups"]
            assert [group["restarts"] for group in groups] == [0, 1] and not set(old) & set(await pids(controller, 1))
            assert groups[1]["last_failure"].startswith("rank 2 died")
            await controller.scale(2)
            assert list((await controller.topology()).ranks) == [0, 1]

    asyncio.run(main())


def test_the_groups_that_have_found_room_start_without_those_that_have_not(monkeypatch):
    config = EngineConfig(model="none", device="cpu", expert_parallel_size=2).settle(0)

    def states():
        return [group["state"] for group in ray.util.placement_group_table().values()]

    async def main():
        nodes = demand.NodeDemand(config)
        async with asyncio.timeout(60):
            while [states().count(state) for state in ("CREATED", "PENDING")] != [2, 1]:
                assert await nodes.ask(3) == 0
                await asyncio.sleep(0.05)
            monkeypatch.setattr(demand, "STRAGGLER_SECONDS", 0)
            while await nodes.ask(3) != 2:
                await asyncio.sleep(0.05)
        assert await nodes.ask(1) == 1
        await nodes.release()

    monkeypatch.setattr(demand, "STRAGGLER_SECONDS", 600)
    asyncio.run(main())


@pytest.mark.slow
def test_a_size_that_does_not_fit_is_refused_and_one_without_room_takes_a_restart(tiny):
    async def main():
        async with serving(tiny(), data_parallel_size=2, max_takeover_bytes=0, placement_timeout=3) as (controller, _):
            old = await pids(controller)
            with pytest.raises(MorayError, match="3 ranks needs 3 CPUs, and 2 of the cluster's 4 are free"):
                await controller.scale(5)
            assert await pids(controller) == old and (await controller.topology()).size == 2
            await controller.scale(1)
            assert not set(old) & set(await pids(controller))
            await check((await controller.topology()).ranks[0], tiny())

    asyncio.run(main())


@pytest.mark.parametrize("room", [pytest.param(None, id="in place"), pytest.param(0, marks=pytest.mark.slow)])
def test_a_size_that_fails_to_load_gives_way_to_the_old_one(tiny, room):
    folder = tiny("qwen3")

    async def main():
        async with serving(folder, data_parallel_size=2, max_takeover_bytes=room) as (controller, _):
            old, checksums = await pids(controller), controller._pin.files
            checksums["model.safetensors"] ^= 1  # to new ranks alone, as if their node had another copy
            with pytest.raises(MorayError, match=r"model\.safetensors has changed"):
                await controller.scale(3 if room is None else 1)
            checksums["model.safetensors"] ^= 1
            topology = await reach(controller, lambda now: now.state == "serving" and len(now.ranks) == 2)
            assert topology.size == 2 and (await pids(controller) == old) == (room is None)
            await check(topology.ranks[1], folder)

    asyncio.run(main())


@pytest.mark.slow
def test_ten_starts_and_stops_leave_nothing(tiny, tmp_path):
    broken, me, ranks, memory = write_tiny(tmp_path, "qwen3"), psutil.Process(), [], []
    edit_tensors(broken, lambda tensors: tensors.pop("model.layers.1.mlp.experts.7.up_proj.weight"))

    async def cycle():
        async with serving(tiny(), data_parallel_size=2) as (controller, topology):
            ranks.extend(map(psutil.Process, await pids(controller)))
            await check(topology.ranks[1], tiny())

    async def fail_in_mid_load():
        controller = Controller(EngineConfig(model=str(broken), device="cpu", data_parallel_size=2), checked=True)
        await controller.start()
        assert "lacks the tensor" in (await reach(controller, lambda topology: topology.state == "failed")).error
        assert_nothing_is_reserved()
        await controller.stop()

    for number in range(10):
        asyncio.run(fail_in_mid_load() if number == 5 else cycle())
        assert_nothing_is_reserved()
        wait_until(lambda: not living_actors() and not any(map(alive, ranks)))
        gc.collect()
        memory.append(sum(process.memory_full_info().uss for process in [me, *filter(alive, me.children(True))]))
    print("MiB of the driver and all of Ray after each cycle:", [size >> 20 for size in memory])
    assert memory[-1] < memory[1] + (50 << 20)


def test_weights_of_nan_fail_the_start(tmp_path):
    folder = edit_tensors(write_tiny(tmp_path, "qwen3"), lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    with pytest.raises(MorayError, match=r"the model fails every prompt .*not finite"):
        LLM(folder, device="cpu")


@pytest.mark.slow
def test_ranks_that_nobody_claims_end_and_leave_nothing(tiny):
    config = EngineConfig(model=str(tiny()), device="cpu", data_parallel_size=2, kv_cache_memory_bytes=1 << 25)
    controller = ray.remote(num_cpus=0)(Controller).remote(config, "unclaimed")
    ray.get(controller.start.remote())
    wait_until(lambda: ray.get(controller.topology.remote()).state == "serving", 240)
    rank = ray.get(controller.topology.remote()).ranks[1]
    ray.kill(controller)
    wait_until(lambda: len(living_actors()) == 2)

    async def serves():
        await check(rank, tiny())

    asyncio.run(serves())
    wait_until(lambda: not living_actors(), 240)


def test_two_replicas_of_two_ranks_and_then_one(tiny):
    folder, prompts = tiny("deepseek"), [random_prompt(length) for length in (1, 8, 33)]
    with LLM(folder, device="cpu", data_parallel_size=2, tensor_parallel_size=2) as llm:
        params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
        results = [*llm.generate(prompts, params), *llm.generate(prompts, params, data_parallel_rank=1)]
        psutil.Process(living_actors()[0]["Pid"]).kill()
        results += llm.generate(prompts, params)
    for result in results:
        (output,) = result.outputs
        logprobs = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert_greedy_matches(oracle(folder), result.prompt_token_ids, output.token_ids, logprobs)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"device": "cpu", "data_parallel_size": 5}, "5 ranks needs 5 CPUs, and 4 of the cluster's 4 are free"),
        ({"device": "cpu", "data_parallel_size": 6, "expert_parallel_size": 2}, "0 of the cluster's 4 are free"),
        ({"device": "cuda", "data_parallel_size": 3, "gpus_per_rank": 0.5}, "1.5 GPUs, and 0 of the cluster's 0"),
    ],
)
def test_asking_for_too_much_says_what_is_missing(tiny, flags, expected):
    if flags["device"] == "cuda" and ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(MorayError, match=expected):
        LLM(tiny(), placement_timeout=4, **flags)
