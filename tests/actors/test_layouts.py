"""On pretended GPUs, each layout gets the right cards and a transport that works, or a refusal before any load."""

import asyncio
import os
import signal
from collections import Counter
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest
import ray

from moray import LLM, MorayError
from moray.actors.controller import Controller
from moray.actors.group import backend_selector, generation
from moray.client.dispatcher import Dispatcher
from moray.config.engine import EngineConfig
from moray.eplb.files import write_placement
from moray.eplb.placement import initial_placement
from moray.moe.table import DEEPEP_BY_STEP
from tests.actors.pretend import pretend_cluster
from tests.actors.test_controller import group_of, reach
from tests.checkpoints import assert_within_bf16_error, random_prompt, write_tiny
from tests.hardware import node
from tests.ranks import Result, request
from tests.server import wait_until

FLAGS = {"device": "cuda", "moe_backend": "torch", "kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 16}
FLAGS |= {"enable_standby": False}  # they would double the processes
PROMPT_SEEDS = 192, 4789
"""These prompts meet few near ties in the router, each of which bfloat16 can turn into a large error."""
EIGHT, FOUR, OTHER_FOUR, LATE_EIGHT = (f"127.0.0.{number}" for number in range(2, 6))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pretend_cluster(tmp_path_factory.mktemp("pretence")) as pretended:
        for gpus in (8, 4, 4):
            pretended.add(gpus)
        yield pretended


@pytest.fixture(autouse=True)
def every_gpu_is_given_back(cluster):
    yield
    wait_until(lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("sixteen"), "deepseek", n_routed_experts=16)


@asynccontextmanager
async def serving(model, ranks, meanwhile=None, **flags):
    controller = Controller(EngineConfig(model=str(model), data_parallel_size=ranks, **FLAGS | flags))
    await controller.start()
    try:
        if meanwhile:
            await meanwhile()
        await reach(controller, lambda topology: topology.state == "serving")
        yield controller
    finally:
        await controller.stop()


async def assert_answers(controller, model):
    """On the first rank and on the last."""
    handles, answers = list((await controller.topology()).ranks.values()), []
    for seed, rank in zip(PROMPT_SEEDS, [handles[0], handles[-1]], strict=True):
        item, result = request(random_prompt(40, seed), 2, prompt_logprobs=0), Result()
        rank.submit.remote("test", [item])
        while not (result and result[-1].finish):
            result += (await rank.poll.remote("test")).outputs
        scored = [entry.chosen for entry in result[0].prompt_logprobs]
        answers.append((item.tokens + result.tokens, scored + result.logprobs))
    assert_within_bf16_error(model, answers, slack=2)


def assert_on_own_cards(cluster, ranks):
    """Each has a card of its own, which is the one that NCCL took every time, and no other process read weights."""
    cards = {rank["pid"]: (rank["node"], int(rank["device"].removeprefix("cuda:"))) for rank in ranks}
    assert len(set(cards.values())) == len(ranks)
    bound = {(pid, node, int(card)) for pid, node, _, card in cluster.events("nccl") if pid in cards}
    assert bound == {(pid, *card) for pid, card in cards.items()}
    assert {interface for *_, interface in cluster.events("bootstrap")} == {"lo"}


def serve_once(cluster, model, ranks, **flags):
    """The group's status."""

    async def main():
        async with serving(model, ranks, **flags) as controller:
            await assert_answers(controller, model)
            return await group_of(controller)

    group = asyncio.run(main())
    assert_on_own_cards(cluster, group["ranks"])
    assert {pid for pid, *_ in cluster.events("load")} == {rank["pid"] for rank in group["ranks"]}
    assert (group["restarts"], group["faults"]) == (0, [])
    return group


def spread(group):
    return sorted(Counter(rank["node"] for rank in group["ranks"]).values(), reverse=True)


def assert_refused(cluster, model, ranks, message, **flags):
    with pytest.raises(MorayError, match=message):
        LLM(model, data_parallel_size=ranks, **FLAGS | flags)
    assert not cluster.events("load")


def test_two_groups_on_one_node_and_a_takeover_that_renumbers_ranks(cluster, model):
    async def main():
        async with serving(model, 6, expert_parallel_size=3, all2all_backend="alltoall") as controller:
            before = [rank for group in (await controller.status())["groups"] for rank in group["ranks"]]
            assert_on_own_cards(cluster, before)
            os.kill(before[3]["pid"], signal.SIGKILL)
            await reach(controller, lambda now: list(now.ranks) == [0, 1, 2, 4, 5] and not now.paused)
            await assert_answers(controller, model)
            await reach(controller, lambda now: len(now.ranks) == 6 and not now.paused)
            after = [rank for group in (await controller.status())["groups"] for rank in group["ranks"]]
            assert_on_own_cards(cluster, after)
            assert sum(pid == before[4]["pid"] for pid, *_ in cluster.events("nccl")) == 3

    with cluster.only({EIGHT: node()}):
        asyncio.run(main())


def test_nodes_of_four_cards(cluster, model, caplog):
    caplog.set_level("INFO", "moray")
    with cluster.only({FOUR: node(4), OTHER_FOUR: node(4)}):
        assert_refused(cluster, model, 8, r"all ranks on one node.* 4 \+ 4", all2all_backend="deepep_low_latency")
        group = serve_once(cluster, model, 8)
    assert (group["transport"], spread(group), group["attention"]) == ("alltoall", [4, 4], "hopper_mla")
    assert "spread as 4 + 4" in group["passed_over"][DEEPEP_BY_STEP.name]
    assert "passes over deepep_low_latency+deepep_high_throughput and deepep_high_throughput: it needs" in caplog.text
    assert "runs transport alltoall, carrying plain; torch experts" in caplog.text


@pytest.mark.slow  # sixteen ranks; tests/moe/test_backends.py has the choice alone
def test_eight_and_four_and_four(cluster, model):
    with cluster.only({EIGHT: node(), FOUR: node(4), OTHER_FOUR: node(4)}):
        group = serve_once(cluster, model, 16)
    assert (group["transport"], spread(group)) == ("alltoall", [8, 4, 4])
    assert "it needs 8 ranks a node" in group["passed_over"][DEEPEP_BY_STEP.name]


def test_a_node_that_joins_late_takes_the_whole_group(cluster, model):
    async def join_late():
        while "PENDING" not in {group["state"] for group in ray.util.placement_group_table().values()}:
            await asyncio.sleep(0.1)
        cluster.add(8)

    with cluster.only({FOUR: node(4), LATE_EIGHT: node()}):
        group = serve_once(cluster, model, 8, meanwhile=join_late, placement_timeout=120)
    assert group["transport"] == DEEPEP_BY_STEP.name
    assert list(group["passed_over"]) == ["hopper_mla_expanded"]  # for the tiny model's heads
    assert [(rank["node"], rank["device"]) for rank in group["ranks"]] == [(LATE_EIGHT, f"cuda:{n}") for n in range(8)]


@pytest.mark.slow  # as above
def test_a_cluster_without_rdma(cluster, model):
    if LATE_EIGHT not in cluster.addresses:
        cluster.add(8)
    with cluster.only({EIGHT: node(rdma=False), LATE_EIGHT: node(rdma=False)}):
        group = serve_once(cluster, model, 16)
    assert (group["transport"], spread(group)) == ("alltoall", [8, 8])
    assert "there is no RDMA device" in group["passed_over"][DEEPEP_BY_STEP.name]


def test_libraries_that_fail_on_one_rank_are_given_up_by_all(cluster, model):
    with cluster.only({FOUR: node(4, 100)}, {"deep_ep does not import": 1, "flashinfer compiles nothing": 2}):
        message = r"deepep_low_latency cannot run: deep_ep failed its start-up check on rank 1: .* does not load"
        assert_refused(cluster, model, 4, message, all2all_backend="deepep_low_latency")
        group = serve_once(cluster, model, 4)
    assert (group["transport"], group["attention"]) == ("alltoall", "triton")
    assert "deep_ep failed its start-up check on rank 1" in group["passed_over"]["deepep_high_throughput"]
    assert "on rank 2: RuntimeError (compiling): ninja failed" in group["passed_over"]["flashinfer_mla"]


def test_a_constructor_that_raises_costs_only_its_own_transport(cluster, model):
    with cluster.only({FOUR: node(4)}, {"low latency raises": 3}):
        group = serve_once(cluster, model, 4)
    assert group["transport"] == "deepep_high_throughput"
    assert "on rank 3: RuntimeError (connecting): NVSHMEM did not start" in group["passed_over"][DEEPEP_BY_STEP.name]


def test_a_constructor_that_hangs_is_refused_at_the_deadline(cluster, model, monkeypatch):
    monkeypatch.setattr(backend_selector, "CONNECT_SECONDS", 1)
    with cluster.only({FOUR: node(4)}, {"every buffer hangs": 0}):
        flags = {"all2all_backend": "deepep_high_throughput", "step_timeout": 4, "gpus_per_rank": 0.5}
        assert_refused(cluster, model, 2, "deepep_high_throughput failed its start-up check .* These can", **flags)


def test_a_group_chooses_again_whenever_all_its_ranks_are_new_and_a_newcomer_must_match(cluster, model, caplog):
    async def lose(controller, *ranks):
        group = await group_of(controller)
        for rank in ranks:
            os.kill(group["ranks"][rank]["pid"], signal.SIGKILL)
        await reach(controller, lambda now: len(now.ranks) <= 2 - len(ranks))

    async def transport_when_whole(controller):
        await reach(controller, lambda now: len(now.ranks) == 2 and not now.paused)
        return (await group_of(controller))["transport"]

    async def main():
        async with serving(model, 2) as controller:
            assert await transport_when_whole(controller) == DEEPEP_BY_STEP.name  # one crash may be chance
            cluster.pretend({FOUR: node(4, peer_access=False)})
            await lose(controller, 0)
            assert await transport_when_whole(controller) == "naive"
            cluster.pretend({FOUR: node(4, capability=100)})
            await lose(controller, 1)
            async with asyncio.timeout(120):
                while "a GPU has compute capability 10.0" not in caplog.text:
                    await asyncio.sleep(0.1)
            await assert_answers(controller, model)
            await lose(controller, 0)
            assert await transport_when_whole(controller) == DEEPEP_BY_STEP.name
            await assert_answers(controller, model)

    with cluster.only({FOUR: node(4)}, {"the first buffer crashes": 1}):
        asyncio.run(main())
    assert "failed its start-up check on rank 1: it died" in caplog.text


async def with_standbys(controller):
    async with asyncio.timeout(240):
        while not all(rank["standby_pid"] for rank in (await group_of(controller))["ranks"]):
            await asyncio.sleep(0.1)
    return await group_of(controller)


@asynccontextmanager
async def one_running_and_two_queued(controller, rank):
    """The sequences of three requests, on a rank with one slot."""
    dispatcher = Dispatcher(controller.topology, controller.config, recovery_timeout=240)
    dispatcher.open()
    try:
        await dispatcher.serving(through_loading=True)
        with ExitStack() as stack:
            jobs = [stack.enter_context(dispatcher.start([request([1, 2], 500)], [[]], rank)) for _ in range(3)]
            await jobs[0].changes()
            yield [job.sequences[0] for job in jobs]
    finally:
        await dispatcher.close()


@pytest.mark.parametrize("losses", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_survivors_under_deepep_hand_their_weights_to_standbys_and_serve_on(cluster, model, losses, monkeypatch):
    monkeypatch.setattr(generation, "ANNOUNCE_SECONDS", 60)  # for a busy machine

    async def main():
        async with serving(model, 2, enable_standby=True, max_num_seqs=1) as controller:
            for lost in range(losses):  # the second time, the survivor is a replacement, and the lost one was a standby
                ranks, loads = (await with_standbys(controller))["ranks"], len(cluster.events("load"))
                async with one_running_and_two_queued(controller, 1 - lost) as sequences:
                    os.kill(ranks[lost]["pid"], signal.SIGKILL)
                    await reach(controller, lambda now, kept=1 - lost: list(now.ranks) == [kept] and not now.paused)
                    assert [(one.rank_losses, one.record.crashes) for one in sequences] == [(1, 1), (1, 0), (1, 0)]
                await assert_answers(controller, model)
                await reach(controller, lambda now: len(now.ranks) == 2 and not now.paused)
                await assert_answers(controller, model)
                group = await group_of(controller)
                assert group["ranks"][1 - lost]["pid"] == ranks[1 - lost]["standby_pid"]
                assert len(cluster.events("load")) == loads + 1 and group["transport"] == DEEPEP_BY_STEP.name
                assert group["ranks"][lost]["experts_from_peers"] == 2 * 8
                assert not any(psutil.pid_exists(pid) for pid in (ranks[1 - lost]["pid"], ranks[lost]["standby_pid"]))

    with cluster.only({FOUR: node(4)}):
        asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_several_standbys_serve_on_alltoall_until_the_group_is_whole(cluster, model, tp_size):
    async def main():
        async with serving(model, 4 // tp_size, tensor_parallel_size=tp_size, enable_standby=True) as controller:
            before = await with_standbys(controller)
            kept = range(4 - tp_size)
            os.kill(before["ranks"][3]["pid"], signal.SIGKILL)
            await reach(controller, lambda now: len(now.ranks) == 4 // tp_size - 1 and not now.paused)
            assert (await group_of(controller))["transport"] == "alltoall"
            await assert_answers(controller, model)
            await reach(controller, lambda now: len(now.ranks) == 4 // tp_size and not now.paused)
            await assert_answers(controller, model)
            after = await group_of(controller)
            assert after["transport"] == before["transport"] == DEEPEP_BY_STEP.name
            assert [after["ranks"][n]["pid"] for n in kept] == [before["ranks"][n]["standby_pid"] for n in kept]

    with cluster.only({FOUR: node(4)}):
        asyncio.run(main())


@pytest.mark.slow
def test_a_standby_that_is_lost_as_it_takes_over_is_replaced_while_the_others_serve(cluster, model):
    async def main():
        async with serving(model, 4, enable_standby=True) as controller:
            before = (await with_standbys(controller))["ranks"]
            os.kill(before[3]["pid"], signal.SIGKILL)
            await reach(controller, lambda now: list(now.ranks) == [0, 2] and not now.paused)
            await assert_answers(controller, model)
            await reach(controller, lambda now: len(now.ranks) == 4 and not now.paused)
            await assert_answers(controller, model)
            after = await group_of(controller)
            assert (after["transport"], after["ranks"][0]["pid"]) == (DEEPEP_BY_STEP.name, before[0]["standby_pid"])
            assert after["last_fault"]["rank"] == 1
            assert not any(psutil.pid_exists(rank["pid"]) for rank in before)

    with cluster.only({FOUR: node(4)}, {"the standby crashes as it takes over": 1}):
        asyncio.run(main())


@pytest.mark.slow
def test_a_group_serves_on_alltoall_while_its_transport_cannot_reach_a_replacement(cluster, model, caplog):
    async def replace_second_rank(controller, facts):
        ranks = (await with_standbys(controller))["ranks"]
        cluster.pretend({FOUR: facts})
        os.kill(ranks[1]["pid"], signal.SIGKILL)
        await reach(controller, lambda now: list(now.ranks) == [0] and not now.paused)
        await reach(controller, lambda now: len(now.ranks) == 2 and not now.paused)
        await assert_answers(controller, model)
        return await group_of(controller)

    async def main():
        async with serving(model, 2, enable_standby=True) as controller:
            group = await replace_second_rank(controller, node(4, peer_access=False))
            assert group["transport"] == "alltoall"
            assert "it needs peer access" in group["passed_over"][DEEPEP_BY_STEP.name]
            assert f"passes over {DEEPEP_BY_STEP.name}: it needs peer access" in caplog.text
            group = await replace_second_rank(controller, node(4))
            assert group["transport"] == DEEPEP_BY_STEP.name and DEEPEP_BY_STEP.name not in group["passed_over"]

    with cluster.only({FOUR: node(4)}):
        asyncio.run(main())


def test_a_placement_that_does_not_suit_the_model_is_not_blamed_on_a_library(cluster, model, tmp_path):
    write_placement(tmp_path / "placement.json", initial_placement(5, 16, 2))
    with cluster.only({FOUR: node(4)}):
        flags = {
            "all2all_backend": "deepep_low_latency",
            "eplb_config": {"placement_file": f"{tmp_path}/placement.json"},
        }
        assert_refused(cluster, model, 2, "^the placement", **flags)
