"""The controller on a Ray of two nodes, with two CPUs each."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from moray import LLM, MorayError, SamplingParams
from moray.actors import cluster
from moray.actors.controller import Controller
from moray.config.engine import EngineConfig
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt
from tests.ranks import Result, request
from tests.server import alive, wait_until


@pytest.fixture(scope="module", autouse=True)
def two_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "RANKS_PER_CORE", 2)
        patch.setattr(cluster, "cores", lambda: 1)
        with cluster.connect(EngineConfig(model="none")):
            patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            address = ray.get_runtime_context().gcs_address
            params = RayParams(
                gcs_address=address, node_ip_address="127.0.0.2", num_cpus=2, object_store_memory=1 << 27
            )
            second = Node(params, head=False, shutdown_at_exit=False)
            try:
                wait_until(lambda: ray.cluster_resources().get("CPU") == 4)
                yield
            finally:
                second.kill_all_processes(check_alive=False)


@pytest.fixture(autouse=True)
def nothing_stays_reserved():
    yield
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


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


def test_a_group_spans_nodes_when_it_must_and_is_restarted_when_a_rank_freezes(tiny):
    async def main():
        async with serving(tiny(), data_parallel_size=3, step_timeout=12) as (controller, topology):
            await check(topology.ranks[2], tiny())
            ranks = (await controller.status())["groups"][0]["ranks"]
            nodes = [rank["node"] for rank in ranks]
            assert len(set(nodes)) == 2 and nodes[0] != nodes[2]
            frozen = psutil.Process(ranks[1]["pid"])
            frozen.suspend()
            await reach(controller, lambda topology: topology.state == "recovering")
            assert "rank 1 has stopped answering" in (await controller.status())["groups"][0]["last_failure"]
        return frozen

    frozen = asyncio.run(main())
    wait_until(lambda: not alive(frozen))


def test_each_group_keeps_to_a_node_and_one_serves_on_while_the_other_restarts(tiny):
    async def main():
        async with serving(tiny(), data_parallel_size=4, expert_parallel_size=2) as (controller, _):
            groups = (await controller.status())["groups"]
            assert [len({rank["node"] for rank in group["ranks"]}) for group in groups] == [1, 1]
            os.kill(groups[1]["ranks"][0]["pid"], signal.SIGKILL)
            topology = await reach(controller, lambda topology: list(topology.ranks) == [0, 1])
            assert topology.state == "serving"
            await check(topology.ranks[1], tiny())
            topology = await reach(controller, lambda topology: len(topology.ranks) == 4)
            await check(topology.ranks[3], tiny())
            groups = (await controller.status())["groups"]
            assert [group["restarts"] for group in groups] == [0, 1]
            assert groups[1]["last_failure"].startswith("rank 2 died")

    asyncio.run(main())


def test_two_replicas_of_two_ranks(tiny):
    folder, prompts = tiny("deepseek"), [random_prompt(length) for length in (1, 8, 33)]
    with LLM(folder, device="cpu", data_parallel_size=2, tensor_parallel_size=2) as llm:
        params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
        results = [*llm.generate(prompts, params), *llm.generate(prompts, params, data_parallel_rank=1)]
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
