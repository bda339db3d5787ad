import random
import time

import numpy as np
import pytest
import torch

from moray.engine.experts.mover import LINE_WORDS, Stage, checksums
from moray.eplb.migration import Migration, plan_rounds
from moray.eplb.placement import arrivals, initial_placement
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt
from tests.eplb.shuffler import Shuffler, assert_slots_hold, fingerprints, generate_while_shuffling, state_of
from tests.eplb.tables import random_placement
from tests.ranks import Engines, request
from tests.server import wait_until


def engines(folder, ranks, *, eplb=(), **flags):
    eplb = {"num_redundant_experts": 2} | dict(eplb)
    return Engines(folder, ranks, enable_eplb=True, eplb_config=eplb, **flags)


def migrate(group, table, to=None):
    """Propose it to these ranks, and give every rank's state once it has ended."""
    ranks, state = range(table.shape[1]), state_of(group)
    migration = Migration(state.settled + 1, state.version, plan_rounds(state.table, table, state.staging))
    for rank in ranks if to is None else to:
        group.call(lambda engine: engine.background_task.propose(migration), rank)
    wait_until(lambda: all(state_of(group, rank).settled == migration.number for rank in ranks), interval=0.01)
    return [state_of(group, rank) for rank in ranks]


def assert_serves(group, folder, count=2):
    requests = [request(random_prompt(40, seed)) for seed in range(count)]
    for item, result in zip(requests, group.generate(requests), strict=True):
        assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)


def test_checksums_see_any_flipped_bit_and_any_reordering():
    rng = np.random.default_rng(0)
    record = rng.integers(0, 256, 3 * 8 * LINE_WORDS, np.uint8)
    rows = np.tile(record, (600, 1))
    words = rows.view(np.uint64)
    for row in range(1, 200):
        rows[row, 61 * row] ^= 1 << row % 8
        words[200 + row, [row, 900 + row]] ^= np.uint64(1 << 63)  # these cancel in a plain sum
        words[400 + row, [row, 2 * row]] = words[400 + row, [2 * row, row]]
    rows[200], rows[400] = np.roll(record, 8 * LINE_WORDS), 0
    sums = checksums(torch.from_numpy(rows), torch.zeros(600, dtype=torch.int64))
    assert len(sums.unique()) == 600
    assert checksums(torch.from_numpy(rows[[0, 0]]), torch.tensor([0, 1])).eq(sums[0]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("family", "quantization", "transport"),
    [
        ("gpt_oss_bf16", None, "alltoall"),
        ("gpt_oss", None, "naive"),
        ("gpt_oss_bf16", "nvfp4", "alltoall"),
        ("gpt_oss_bf16", "fp8", "naive"),
    ],
)
def test_swap_cycle_and_100_random_placements_while_decoding(tiny, family, quantization, transport):
    flags = {"quantization": quantization, "all2all_backend": transport, "moe_activations": "bf16"}
    with engines(tiny(family), 3, eplb={"num_redundant_experts": 4}, **flags) as group:
        first = state_of(group).table
        experts = fingerprints(group, first)
        prompts = [random_prompt(9, seed) for seed in range(3)]
        expected = group.generate([request(prompt, 12) for prompt in prompts])

        swapped = first.copy()
        swapped[0, [0, 1], 0] = swapped[0, [1, 0], 0]
        cycled = swapped.copy()
        cycled[1, :, 1] = np.roll(cycled[1, :, 1], 1)
        for table, moves in ((swapped, 2), (cycled, 5)):
            for state in migrate(group, table):
                assert np.array_equal(np.sort(state.table), np.sort(table)) and state.moves == moves
            assert_slots_hold(group, experts)

        for index, result in generate_while_shuffling(group, prompts, 12, placements=100):
            assert result.tokens == expected[index].tokens
            assert result.logprobs == pytest.approx(expected[index].logprobs, abs=1e-4)
        assert_slots_hold(group, experts)
        for rank in range(3):
            assert min(group.call(lambda engine: engine.background_task.decode_steps, rank)) > 0


def test_a_commit_in_every_step_with_random_delays_keeps_one_order_of_collectives(tiny):
    def after(engine):
        engine.calls, delays = [], random.Random(engine.group.rank)

        def logged(name, collective):
            def call(*arguments):
                time.sleep(delays.choice([0, 0, 0, 0, 0.003]))
                engine.calls.append((engine.step, engine.phase.name, name, engine.background_task.state.version))
                return collective(*arguments)

            return call

        for name in ("share", "all_to_all", "all_gather", "reduce_scatter"):
            setattr(engine.group, name, logged(name, getattr(engine.group, name)))
        engine.background_task = Shuffler(engine, 10**6)

    with engines(tiny(), 4, after=after, eplb={"num_redundant_experts": 4, "staging_bytes": 1}) as group:
        requests = [request(random_prompt(5 + 9 * rank), 260 - 70 * rank) for rank in range(3)]  # the fourth has none
        results = group.generate(requests)
        calls = [group.call(lambda engine: [call for call in engine.calls if call[0] < 260], rank) for rank in range(4)]
    for item, result in zip(requests, results, strict=True):
        assert_greedy_matches(oracle(tiny()), item.tokens, result.tokens, result.logprobs)
    assert calls[0] == calls[1] == calls[2] == calls[3]
    assert calls[0][-1][-1] >= 200, "too few placements were committed"


def test_no_step_exceeds_the_budget_and_staging_is_bounded(tiny):
    budget = 50_001

    def after(engine):
        engine.moved, all_to_all = {}, engine.group.all_to_all

        def counted(rows, send, receive):
            if engine.phase.name == "background":
                engine.moved[engine.step] = engine.moved.get(engine.step, 0) + np.array([rows.nbytes, sum(receive)])
            return all_to_all(rows, send, receive)

        engine.group.all_to_all = counted

    with engines(tiny(), 3, after=after, eplb={"bytes_per_step": budget, "staging_bytes": 400_000}) as group:
        first = state_of(group)
        assert (first.record_bytes, first.staging) == (3 * 256 * 64 * 4, 2)
        table = random_placement(np.random.default_rng(0), 2, 8, 3, 4, full=True)
        states = migrate(group, table)
        moved = np.array([group.call(lambda engine: list(engine.moved.values()), rank) for rank in range(3)])
        assert moved.max() == max(state.peak_step_bytes for state in states) == budget
        assert states[0].moves == arrivals(first.table, table).sum()
        assert states[0].bytes == moved[..., 0].sum() == states[0].moves * (first.record_bytes + 8)
        assert_serves(group, tiny())


def test_each_replica_takes_its_share_and_each_choice_runs_once(tiny):
    def before(rank):
        torch.use_deterministic_algorithms(True)  # new memory is filled with NaN

    def after(engine):
        experts = engine.runner.decoder.layers[0].moe.experts
        engine.taken, forward = torch.zeros(5, dtype=torch.int64), experts.forward

        def counted(batch):
            engine.taken += batch.slots[batch.slots >= 0].bincount(minlength=5)
            return forward(batch)

        experts.forward = counted

    table = initial_placement(2, 8, 2, 2)
    table[:, :, 4] = [7, 0]
    with engines(tiny(), 2, before=before, after=after, placement=table) as group:
        assert_serves(group, tiny(), count=32)
        taken = np.array([group.call(lambda engine: engine.taken.tolist(), rank) for rank in range(2)])
        load = sum(group.call(lambda engine: engine.background_task.read_load(), rank) for rank in range(2))
    assert load.sum(1).tolist() == [32 * (40 + 7) * 2] * 2
    assert np.bincount(table[0].ravel(), taken.ravel()).tolist() == load[0].tolist()
    for expert in (0, 7):
        assert 0.4 < taken[table[0] == expert][0] / load[0, expert] < 0.6


def corrupt(engine):
    all_to_all = engine.group.all_to_all

    def flipping(rows, send, receive):
        arrived, work = all_to_all(rows, send, receive)
        if engine.phase.name == "background" and engine.faulty and engine.group.rank == 1:
            work.wait()
            arrived[len(arrived) // 3] ^= 4
        return arrived, work

    engine.faulty, engine.group.all_to_all = True, flipping


def withhold(engine):
    vote = engine.background_task.vote

    def silent():
        mine, sent = vote(), engine.background_task.state.bytes
        return mine - mine % len(Stage) if engine.faulty and sent and engine.group.rank == 1 else mine

    engine.faulty, engine.background_task.vote = True, silent


@pytest.mark.parametrize(
    ("after", "to", "failure"), [(corrupt, None, "corrupt"), (withhold, None, "late"), (None, [1], "late")]
)
def test_a_failed_transfer_keeps_the_old_placement_and_the_next_works(tiny, after, to, failure):
    with engines(tiny(), 2, after=after, eplb={"transfer_timeout": 0.5}) as group:
        old = state_of(group).table
        experts, new = fingerprints(group, old), old[:, ::-1].copy()
        group.submit([running := request(random_prompt(20), 60)])
        for state in migrate(group, new, to):
            assert (state.failure, state.version, state.moves) == (failure, 0, 0)
            assert np.array_equal(state.table, old)
        result = group.outputs(running)
        assert_greedy_matches(oracle(tiny()), running.tokens, result.tokens, result.logprobs)
        assert_slots_hold(group, experts)

        # A proposal that arrives after its migration was given up starts nothing.
        group.call(lambda engine: engine.background_task.propose(Migration(1, 0, [])))
        wait_until(lambda: group.call(lambda engine: engine.phase.name) == "idle")

        group.call(lambda engine: setattr(engine, "faulty", False), 1)
        for state in migrate(group, new):
            assert state.failure is None and np.array_equal(np.sort(state.table), np.sort(new))
        assert_slots_hold(group, experts)
        assert_serves(group, tiny())
