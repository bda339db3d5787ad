"""The ranks of a group always agree about the next collective."""

import random
import time
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest

from moray.comm.group import Group
from moray.engine import lockstep
from moray.engine import rank_model as startup
from moray.engine.inbox import Submit
from moray.engine.runner.runner import Runner
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt
from tests.engine.standins import as_on_a_gpu
from tests.ranks import Engines, request
from tests.server import wait_until

TRANSPORTS = ["naive", "alltoall"]


def record(_):
    """Log each collective and each step's plan in this rank's process."""
    Group.log = log = defaultdict(list)

    def logged(original, name, describe):
        def call(self, *arguments):
            log[name].append(describe(*arguments))
            return original(self, *arguments)

        return call

    for name in ("share", "all_gather", "reduce_scatter", "all_to_all"):
        setattr(Group, name, logged(getattr(Group, name), "collectives", lambda *_, name=name: name))
    Runner.forward = logged(Runner.forward, "plans", lambda chunks, rows, plan: plan)


def logs(engines, name):
    """Once every rank sleeps."""
    ranks = range(len(engines.pids))
    wait_until(lambda: all(engines.call(lambda engine: engine.phase.name == "idle", rank) for rank in ranks))
    return [engines.call(lambda _: Group.log[name], rank) for rank in ranks]


def check(folder, item, result):
    assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_one_rank_with_work_wakes_the_other_whenever_the_work_lands(tiny, transport):
    rng = random.Random(0)
    with Engines(tiny(), 2, before=record, all2all_backend=transport) as engines:
        # From a cold start, after an idle gap, and then around the moment at which the group falls asleep.
        done = []
        for index, gap in enumerate([0, 1, *(rng.uniform(0, 0.004) for _ in range(60))]):
            time.sleep(gap)
            item = request(random_prompt(5, index), 2)
            done.append((item, engines.generate([item], rank=1 if index < 2 else rng.randrange(2))[0]))
        first, second = logs(engines, "collectives")
    assert first == second
    assert len(set(first)) > 1
    for item, result in done:
        check(tiny(), item, result)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_with_no_one_and_many_tokens_choose_the_same_bucket_mode_and_rounds(tiny, transport):
    chunk, folder = 8, tiny("gpt_oss")
    flags = {"all2all_backend": transport, "all2all_max_tokens": chunk}
    with Engines(folder, 3, before=record, after=partial(as_on_a_gpu, mixed=(16,)), **flags) as engines:
        decoding = request([5], 400)
        engines.submit([decoding], 1)
        engines.outputs(decoding, 2)
        for later in ([request(random_prompt(3 * chunk + 1), 3)], [request([seed], 5) for seed in range(11)]):
            for item, result in zip(later, engines.generate(later, rank=2), strict=True):
                check(folder, item, result)
        check(folder, decoding, engines.outputs(decoding))
        plans, collectives = logs(engines, "plans"), logs(engines, "collectives")
    assert plans[0] == plans[1] == plans[2]
    assert collectives[0] == collectives[1] == collectives[2]
    seen = {(plan.rows, bool(plan.shapes), plan.rounds) for plan in plans[0]}
    assert seen >= {((0, 1, 3 * chunk + 1), False, 4), ((1, 1, 1), True, 1), ((32, 32, 32), True, 4)}


def test_a_step_is_agreed_before_the_tokens_of_the_last_one_are_waited_for(tiny):
    def note_order(engine):
        as_on_a_gpu(engine)
        engine.overlapped, share = [], engine.group.share
        engine.group.share = lambda vote: engine.overlapped.append(bool(engine._in_flight.samples)) or share(vote)

    with Engines(tiny(), 2, after=note_order) as engines:
        engines.generate([request(random_prompt(9), 6)])
        assert engines.call(lambda engine: engine.overlapped)[:7] == [False] + [True] * 6


def test_prompts_that_come_to_busy_ranks_begin_a_few_steps_apart(tiny):
    def feed(engine):
        """While the rank decodes, a prompt arrives before every third step."""
        schedule, left = engine.scheduler.schedule, [request(random_prompt(6, seed), 1) for seed in range(8)]

        def fed(**options):
            if left and engine.step > 5 and engine.scheduler.running and engine.step % 3 == engine.group.rank:
                engine.inbox.post(Submit([left.pop()]))
            return schedule(**options)

        engine.scheduler.schedule = fed

    with Engines(tiny(), 3, before=record, after=feed, all2all_backend="naive") as engines:
        engines.generate([request([seed], 120) for seed in range(3)])
        plans = logs(engines, "plans")[0]
    prompts = [[max(rows - 1, 0) // 5 for rows in plan.rows] for plan in plans if max(plan.rows) > 1]
    assert sum(map(sum, prompts)) == 24
    assert len(prompts) <= 14, "each would have had a step of its own"


def test_a_warm_up_far_longer_than_a_step_delays_the_start_of_every_rank(tiny, tmp_path):
    step_timeout, warmed_up = 2, tmp_path / "rank 1 has warmed up"

    def slow(rank):
        warm_up = startup.warm_up

        def slow_warm_up(*arguments):
            time.sleep(2 * step_timeout)
            warmed_up.touch()
            return warm_up(*arguments)

        if rank == 1:
            startup.warm_up = slow_warm_up

    def note(engine):
        engine.started_after_peer = warmed_up.exists()

    with Engines(tiny(), 2, before=slow, after=note, step_timeout=step_timeout) as engines:
        assert engines.call(lambda engine: engine.started_after_peer, rank=0)
        item = request(random_prompt(5))
        check(tiny(), item, engines.generate([item])[0])


def test_the_totals_count_only_the_vote_as_waiting_for_peers(tiny):
    def use_counting_clock(engine):
        """It stands still, but for 1 in each vote, 10 in each scheduling and 100 in each forward pass."""
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
        lockstep.time = clock

        def taking(ticks, function):
            def call(*arguments, **options):
                clock.now += ticks
                return function(*arguments, **options)

            return call

        engine.group.share = taking(1, engine.group.share)
        engine.scheduler.schedule = taking(10, engine.scheduler.schedule)
        engine.runner.forward = taking(100, engine.runner.forward)

    with Engines(tiny(), 2, after=use_counting_clock, max_num_seqs=1) as engines:
        engines.generate([request([1], 10), request([2], 10)], rank=0)
        for rank in (0, 1):
            totals = engines.call(lambda engine: engine.totals, rank)
            assert (totals.steps, totals.peer_wait_seconds, totals.step_seconds) == (20, 20, 20 * 111)


@pytest.mark.slow
def test_the_totals_point_at_a_straggler(tiny):
    def dawdle(engine):
        schedule = engine.scheduler.schedule
        engine.scheduler.schedule = lambda **options: time.sleep(0.05 * engine.group.rank) or schedule(**options)

    with Engines(tiny(), 2, after=dawdle, max_num_seqs=1) as engines:
        first, second = engines.generate([request([1], 10), request([2], 10)], rank=0)
        prompt, slow = (engines.call(lambda engine: engine.totals, rank) for rank in (0, 1))
    assert prompt.steps == slow.steps == 20
    assert prompt.peer_wait_seconds > slow.peer_wait_seconds + 0.5
    assert 0 < slow.all2all_seconds < 2 * slow.step_seconds
    assert second[0].queue_seconds > first[0].queue_seconds + 0.4
