"""Groups replay graphs whatever arrives, and answer as they would without."""

import random
from collections import Counter
from functools import partial

import pytest

from moray.comm.group import Group
from moray.moe.table import TRANSPORTS
from moray.moe.transports.alltoall import AllToAll
from tests.checkpoints import assert_greedy_matches, assert_within_bf16_error, oracle, random_prompt
from tests.engine.standins import as_on_a_gpu
from tests.hardware import need
from tests.ranks import Engines, request

GPU = {"device": "cuda", "gpus_per_rank": 0.5, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
GPU |= {"moe_activations": "bf16", "enable_prefix_caching": False}
DBO = {"enable_dbo": True, "dbo_decode_token_threshold": 3}


def keep_plans(engine):
    engine.plans, forward = [], engine.runner.forward

    def kept(chunks, rank, plan):
        engine.plans.append(plan)
        return forward(chunks, rank, plan)

    engine.runner.forward = kept


def padded(engine, **changes):
    as_on_a_gpu(engine, **changes)
    keep_plans(engine)


def arrive(engines, leaders, count, longest):
    """Each request comes to some rank when the one before has a few tokens."""
    rng, requests = random.Random(0), []
    for index in range(count):
        item = request(random_prompt(round(longest ** rng.random()), index), rng.randint(3, 14))
        engines.submit([item], rng.choice(leaders))
        engines.outputs(item, rng.choice([0, 0, 1, 2]))
        requests.append(item)
    return [(item, engines.outputs(item)) for item in requests]


def graph_share(engines):
    totals = engines.call(lambda engine: engine.totals)
    return totals.graph_steps / totals.steps


def count_bytes(_):
    """What `alltoall` sends, and what its tokens need: a row to each rank with one of their experts, and one back."""
    Group.counted = counted = Counter()
    all_to_all, dispatch = Group.all_to_all, AllToAll.dispatch

    def sending(self, rows, send, receive):
        counted["sent"] += rows.nbytes
        return all_to_all(self, rows, send, receive)

    def needing(self, x, routes, *rest):
        visits = sum(len({slot // self.spec.slots for slot in row if slot >= 0}) for row in routes.slots.tolist())
        counted["needed"] += 2 * visits * x.shape[1] * x.element_size()
        return dispatch(self, x, routes, *rest)

    Group.all_to_all, AllToAll.dispatch = sending, needing


def test_eight_ranks_replay_graphs_of_their_own_size_and_send_only_what_is_needed(tiny):
    flags = {"all2all_backend": "alltoall", "max_num_batched_tokens": 48}
    with Engines(tiny(), 8, before=count_bytes, after=partial(padded, whole_rows=0), **flags) as engines:
        served = arrive(engines, range(8), 30, 90)
        share, plans = graph_share(engines), engines.call(lambda engine: engine.plans)
        counted = sum((engines.call(lambda _: Group.counted, rank) for rank in range(8)), Counter())
    for item, result in served:
        assert_greedy_matches(oracle(tiny()), item.tokens, result.tokens, result.logprobs)
    assert share == 1
    assert any({(1, False), (48, True)} <= {shape[:2] for shape in plan.shapes} for plan in plans)
    print(f"{len(plans)} steps; sent {counted['sent'] / counted['needed']:.2f} times the bytes that were needed")
    assert counted["needed"] <= counted["sent"] <= 1.5 * counted["needed"]


@pytest.mark.parametrize(
    ("family", "flags", "changes"),
    [
        ("deepseek", {"all2all_backend": "naive", "tensor_parallel_size": 2, **DBO}, {}),
        (
            "deepseek",
            {"all2all_backend": "alltoall", "tensor_parallel_size": 2, "all2all_max_tokens": 7, **DBO},
            {"whole_rows": 0},
        ),
        ("qwen35", {"all2all_backend": "alltoall", **DBO}, {"whole_rows": 1}),
        # Whole graphs with each rank's own rows up to 16, and stretches beyond, as with DeepEP's two modes.
        ("gpt_oss", {"all2all_backend": "naive", "all2all_max_tokens": 8}, {"same_graph": False, "whole_rows": 16}),
    ],
)
def test_every_kind_of_graph_gives_the_eager_answer(tiny, family, flags, changes):
    leaders = [0, flags.get("tensor_parallel_size", 1)]
    with Engines(tiny(family), 2, after=partial(padded, **changes), max_num_batched_tokens=48, **flags) as engines:
        served = arrive(engines, leaders, 12, 70)
        burst = [request(random_prompt(2, seed), 3 + seed // 2) for seed in range(11)]
        served += zip(burst, engines.generate(burst, 0), strict=True)
        share, plans = graph_share(engines), engines.call(lambda engine: engine.plans)
    for item, result in served:
        assert_greedy_matches(oracle(tiny(family)), item.tokens, result.tokens, result.logprobs)
    assert share == 1
    assert {shape.split for plan in plans for shape in plan.shapes} == {False, "enable_dbo" in flags}
    if "same_graph" in changes:
        assert {plan.graph for plan in plans} == {True, False}
        assert any(plan.graph and len(set(plan.shapes)) == 2 for plan in plans)


def on_the_gpu(folder, **flags):
    leaders = [0, flags.get("tensor_parallel_size", 1)][: flags.get("data_parallel_size", 2)]
    with Engines(folder, 2, after=keep_plans, **GPU | flags) as engines:
        served = arrive(engines, leaders, 24, 1900)
        burst = [request(random_prompt(2, seed), 4 + seed // 2) for seed in range(11)]
        served += zip(burst, engines.generate(burst, 0), strict=True)
        return served, graph_share(engines), engines.call(lambda engine: engine.plans)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "transport", "flags"),
    [
        ("qwen3", "auto", {}),
        ("qwen3", "auto", DBO),
        ("qwen3", "naive", DBO),
        ("qwen3", "deepep_high_throughput", {}),
        ("deepseek", "alltoall", DBO),
        ("deepseek", "alltoall", {"tensor_parallel_size": 2, "data_parallel_size": 1}),
        ("deepseek", "nvshmem", {"all2all_max_tokens": 512}),
    ],
    ids=str,
)
def test_two_gpu_ranks_replay_graphs_under_random_arrivals(tiny, family, transport, flags):
    need(TRANSPORTS["deepep_low_latency" if transport == "auto" else transport])
    served, share, plans = on_the_gpu(
        tiny(family), all2all_backend=transport, dbo_prefill_token_threshold=4096, **flags
    )
    print(f"{share:.1%} of {len(plans)} steps replayed graphs")
    assert_within_bf16_error(tiny(family), [(item.tokens + out.tokens, out.logprobs) for item, out in served])
    assert share >= 0.95
    assert any(shape.split for plan in plans for shape in plan.shapes) == ("enable_dbo" in flags)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["alltoall", "nvshmem", "deepep_low_latency"])
def test_two_gpu_ranks_give_the_same_bits_with_and_without_graphs(tiny, transport):
    need(TRANSPORTS[transport])
    answers, shares = [], []
    for eager in (False, True):
        served, share, _ = on_the_gpu(tiny("qwen3"), all2all_backend=transport, deterministic=True, enforce_eager=eager)
        answers.append([(out.tokens, out.logprobs) for _, out in served])
        shares.append(share)
    assert answers[0] == answers[1]
    assert shares == [1, 0]
