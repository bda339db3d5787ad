"""Survivors give up KV pages for the lost experts, and take them back, and no request notices."""

import random

import numpy as np
import pytest
import torch

from moray.actors.group.layouts import plan_takeover
from moray.config.engine import EngineConfig
from moray.engine.setup.elastic import ElasticMemory
from moray.eplb.placement import check_placement, initial_placement, spread
from moray.messages.groups import RankInventory
from moray.moe.table import TRANSPORTS
from moray.scheduler.pages import PagePool
from tests.checkpoints import assert_greedy_matches, assert_within_bf16_error, oracle, random_prompt
from tests.drafters import write_with_mtp
from tests.hardware import need
from tests.ranks import Engines, on_ranks, request

ALL = 1 << 60


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_elastic_memory_keeps_the_pages_below_its_level(device):
    def main(group):
        rng, scale = random.Random(0), 1 if device == "cpu" else 64
        torch.empty(1, device=device)
        for _ in range(20):
            stripes, width = rng.randint(1, 5), scale * rng.choice([96, 1024, 5000])
            levels = sorted(rng.sample(range(1, 300), rng.randint(1, 4)))
            memory = ElasticMemory(stripes, width, levels, group.device)
            pages, kept = memory.tensor.view(stripes, -1, width), 0
            for level in rng.choices(range(len(levels)), k=6):
                memory.go_to(level)
                assert pages[:, : min(kept, levels[level])].eq(7).all()
                kept = levels[level]
                pages[:, :kept] = 7
                assert pages[:, :kept].eq(7).all()
                assert 0 <= memory.nbytes(level) - stripes * kept * width <= 2 * stripes * scale * scale * 4096
            memory.go_to(-1)

    on_ranks(1, main, device)


@pytest.mark.parametrize("seed", range(20))
def test_a_pool_that_is_resized_loses_no_held_page_and_confuses_none(seed):
    rng, pool = random.Random(seed), PagePool(150)
    contents, held = {}, []
    for name in range(600):
        if rng.random() < 0.05:
            pages = rng.randint(len(set(held)) + 1, 150)
            moves = pool.resize(pages, movable=max(held, default=0) >= pages or rng.random() < 0.5)
            before, contents = (
                [contents[page] for page in held],
                contents | {moves[old]: contents[old] for old in moves},
            )
            held, contents = [moves.get(page, page) for page in held], {p: contents[p] for p in contents if p < pages}
            assert [contents[page] for page in held] == before
        elif held and rng.random() < 0.45:
            pool.release([held.pop(rng.randrange(len(held)))])
        elif pool.holds(key := (rng.randrange(name + 1), b"")):
            held.append(pool.reuse(key))
            assert contents[held[-1]] == key[0]
        elif pool.free:
            page = pool.allocate()
            assert 0 < page <= pool.size and page not in held
            contents[page] = name
            held.append(page)
            pool.publish(page, (name, b""))
        assert pool.free == pool.size - len(set(held))


def test_a_takeover_borrows_what_free_memory_lacks_and_waits_only_if_the_caches_are_too_small():
    config, whole = EngineConfig(model="none"), initial_placement(4, 12, 3)

    def plan(free, lendable):
        survivors = {
            rank: RankInventory(whole, rank, 100, room, lendable) for rank, room in zip((0, 2), free, strict=True)
        }
        return plan_takeover(config, whole, survivors)

    assert plan((300, 900), 0).lent_bytes == 0  # two more slots, and one layer of the four old ones
    assert plan((900, -20), 320).lent_bytes == 320
    assert plan((900, -20), 319) is None
    check_placement(plan((0, 0), 500).placement, 12)


def cache_state(engine):
    return engine.scheduler.pool.size, engine.scheduler.preemptions, engine.worker._cache.nbytes


def fill_the_front(engines, tokens):
    """With cached pages, so that later requests get those at the end."""
    engines.generate([request(random_prompt(100, 50 + seed), 1) for seed in range(tokens // 96)], 0)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt_oss", {}),
        ("deepseek_v32", {"kv_cache_memory_bytes": 12 << 20}),
        ("qwen3", {"tensor_parallel_size": 2}),
        (
            "mtp",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "kv_cache_memory_bytes": 6 << 20},
        ),
        pytest.param("qwen35", {}, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", {"kv_cache_memory_bytes": 1 << 27}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_requests_go_on_while_the_cache_shrinks_and_grows(tiny, tmp_path, family, flags):
    folder = write_with_mtp(tmp_path, "deepseek") if family == "mtp" else tiny(family)
    tp_size = flags.get("tensor_parallel_size", 1)
    flags = {"max_num_batched_tokens": 64, "kv_cache_memory_bytes": 1 << 20} | flags
    with Engines(folder, 2, **flags) as engines:
        whole, tokens = engines.info.placement, engines.info.summary["kv_cache_tokens"]
        pages, _, nbytes = engines.call(cache_state)
        fill_the_front(engines, tokens * 3 // 4)
        running = [request(random_prompt(tokens // 16, seed), 60) for seed in range(3)]
        engines.submit(running)
        engines.outputs(running[-1], 2)

        alone = spread(whole, tp_size)
        engines.regroup(range(tp_size, 2 * tp_size), alone, nbytes // 2)
        left, preemptions, left_bytes = engines.call(cache_state)
        assert pages // 4 <= left <= pages // 2 and left_bytes <= nbytes // 2
        assert (preemptions > 0) == (tp_size > 1), "pages are moved where they can be"
        assert engines.info.model.max_model_len == min(tokens, 2048)
        engines.outputs(running[-1], 8)

        engines.regroup([], alone, ALL)  # none of them fits now
        short = request(random_prompt(9), 4)
        engines.generate([short], 0)
        assert engines.call(lambda engine: set(engine.scheduler.too_long)) == {item.id for item in running}

        engines.regroup([], alone)
        assert engines.call(cache_state)[::2] == (pages, nbytes)
        results = [engines.outputs(item) for item in [*running, short]]
    for item, result in zip([*running, short], results, strict=True):
        assert len(result.tokens) == item.max_tokens
        assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "transport"), [("gpt_oss", "nvshmem"), ("deepseek", "alltoall")])
def test_gpu_survivors_lend_pages_and_capture_their_graphs_as_they_go(tiny, family, transport):
    need(TRANSPORTS[transport], ranks=2)
    flags = {"device": "cuda", "gpus_per_rank": 0.33, "max_num_seqs": 16, "max_num_batched_tokens": 1024}
    flags |= {"all2all_backend": transport, "moe_activations": "bf16", "kv_cache_memory_bytes": 1 << 28}

    def spend_pages(engine):
        pool = engine.scheduler.pool
        pool.release(np.array([pool.allocate() for _ in range(pool.free)]).tolist())  # the last are handed out first

    with Engines(tiny(family), 3, **flags) as engines:
        engines.call(spend_pages)
        running = [request(random_prompt(30 + 200 * seed, seed), 100) for seed in range(3)]
        engines.submit(running)
        for lost, tokens in ((2, 3), (1, 30)):
            engines.outputs(running[-1], tokens)
            engines.regroup([lost], spread(engines.info.placement, lost), (1 << 28) // (lost + 1))
            assert engines.call(cache_state)[1] == 0 and engines.call(cache_state)[2] < 0.7 * (1 << 28)
            running.append(request(random_prompt(700, lost), 40))
            engines.submit(running[-1:])
        results = [engines.outputs(item) for item in running]
        totals = engines.call(lambda engine: engine.totals)
    assert totals.graph_steps >= 0.9 * totals.steps
    assert_within_bf16_error(
        tiny(family), [(a.tokens + b.tokens, b.logprobs) for a, b in zip(running, results, strict=True)]
    )
