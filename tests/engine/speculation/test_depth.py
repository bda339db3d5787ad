"""The choice of depth, on simulated steps; and synthetic acceptance."""

import random
from itertools import takewhile

import pytest

from moray.engine.speculation.depth import DepthChooser
from moray.engine.speculation.drafter import DraftVote
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt
from tests.ranks import Engines, request

IDLE = DraftVote(0, 0, 0, False, 0, 0, 0)


def simulate(chooser, steps, batch, chance, draft_cost, fixed_cost=0, prompts=False):
    """Tokens a sequence for each plain step's time. A vote tells of the step before it."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    accepted = rejected = microseconds = 0
    for _ in range(steps):
        depth = chooser.depth
        offers = batch * bool(depth)
        vote = DraftVote(batch, offers, depth, prompts, accepted, rejected, microseconds, asked=offers)
        chooser.observe([vote, IDLE])
        runs = [len(list(takewhile(lambda _: rng.random() < chance, range(depth)))) for _ in range(batch)]
        accepted, rejected = sum(runs), sum(run < depth for run in runs)
        microseconds = int(2000 * (1 + fixed_cost * bool(depth) + draft_cost * depth) * rng.uniform(0.97, 1.03))
        tokens, seconds = tokens + batch + accepted, seconds + microseconds / 2000
    return tokens / batch / seconds


def best_rate(chance, draft_cost):
    return max(sum(chance**count for count in range(depth + 1)) / (1 + draft_cost * depth) for depth in range(6))


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("chance", "draft_cost"), [(0, 0.1), (0, 0.6), (0.5, 0.9)])
def test_drafts_that_do_not_pay_cost_under_three_percent(batch, chance, draft_cost):
    assert simulate(DepthChooser(5), 512, batch, chance, draft_cost) > 0.97


@pytest.mark.parametrize(("chance", "draft_cost"), [(0.6, 0.2), (0.8, 0.3), (0.95, 0.05)])
def test_it_comes_near_the_best_depth_even_after_a_bad_spell(chance, draft_cost):
    chooser = DepthChooser(5)
    simulate(chooser, 500, 4, 0, draft_cost)
    simulate(chooser, 1000, 4, chance, draft_cost)
    assert simulate(chooser, 2000, 4, chance, draft_cost) > 0.95 * best_rate(chance, draft_cost)


def test_it_looks_past_a_first_draft_that_does_not_pay():
    assert simulate(DepthChooser(5), 400, 1, 0.95, 0.05, fixed_cost=1) > 2


def test_drafts_that_have_turned_wrong_end_although_every_step_has_a_prompt():
    chooser = DepthChooser(5)
    simulate(chooser, 150, 32, 0.9, 0.1)
    assert simulate(chooser, 500, 32, 0.9, 0.1, prompts=True) > 2
    simulate(chooser, 800, 32, 0, 0.1, prompts=True)
    assert chooser.depth == 0


def test_a_trial_that_cannot_be_timed_is_given_up():
    chooser = DepthChooser(5)
    while not chooser.depth:
        simulate(chooser, 12, 32, 0.5, 0.9)
    simulate(chooser, 200, 32, 0.5, 0.9, prompts=True)
    assert chooser.depth == 0


def trial_steps(batch, drafting, rejected):
    """How long the first trial lasts, if drafts cost nothing and none is right."""
    chooser, depths = DepthChooser(5), []
    for _ in range(100):
        depths.append(depth := chooser.depth)
        chooser.observe([DraftVote(batch, drafting * depth, depth, False, 0, rejected * depth, 2000)])
    return sum(depths)


def test_a_trial_ends_with_its_fourth_wrong_draft():
    assert [trial_steps(batch, batch, batch) for batch in (1, 2, 4)] == [4, 2, 1]


@pytest.mark.parametrize("right", [False, True])
def test_a_large_batch_drafts_once_and_then_waits_for_the_verdicts(right):
    """They come two votes after the drafts, since the next step is queued ahead."""
    chooser, depths = DepthChooser(1), [0, 0]
    for _ in range(100):
        judged = 64 * depths[-2]
        depths.append(depth := chooser.depth)
        chooser.observe([DraftVote(64, 64 * depth, depth, False, judged * right, judged * (not right), 2000)])
    trial = depths[depths.index(1) :]
    assert trial[:3] == [1, 0, 0] and set(trial[3:]) == {int(right)}


def test_a_large_batch_without_any_draft_ends_the_lookups_at_once():
    assert trial_steps(128, 0, 0) == 1


def look_up_for(chooser, steps, batch, drafting, prompts=False):
    """The depths, if so many sequences have drafts, all of them right, and the lookups cost a tenth of a step."""
    depths = []
    for _ in range(steps):
        depths.append(depth := chooser.depth)
        offers, microseconds = drafting * bool(depth), 2200 if depth else 2000
        vote = DraftVote(batch, offers, depth * bool(offers), prompts, offers * depth, 0, microseconds)
        chooser.observe([vote._replace(asked=batch * bool(depth))])
    return depths


@pytest.mark.parametrize("prompts", [False, True])
def test_lookups_end_when_the_matches_do(prompts):
    chooser = DepthChooser(5)
    assert look_up_for(chooser, 600, 128, 100)[-1] >= 4
    assert look_up_for(chooser, 4000, 128, 0, prompts)[-1000:].count(0) > 950


@pytest.mark.parametrize("prompts", [False, True])
def test_one_step_without_drafts_ends_no_trial_by_bad_luck_or_for_want_of_room(prompts):
    chooser, batch = DepthChooser(5), 128 if prompts else 32
    while not chooser.depth:
        look_up_for(chooser, 1, batch, 0)
    chooser.observe([DraftVote(batch, 0, 0, prompts, 0, 0, 2000)])
    assert look_up_for(chooser, 60, batch, batch // 2)[-1] > 1


def test_good_drafts_outlast_prompts_that_leave_them_no_room():
    chooser = DepthChooser(5)
    depth = look_up_for(chooser, 600, 128, 100)[-1]
    for _ in range(1000):
        chooser.observe([DraftVote(128, 0, 0, True, 0, 0, 50_000)])
    assert chooser.depth == depth >= 4


def test_a_vote_counts_the_decodes_that_a_prompt_has_left_room(tiny):
    def record_votes(engine):
        engine.votes, plan = [], engine.drafter.plan
        engine.drafter.plan = lambda votes, own: engine.votes.extend(own) or plan(votes, own)

    flags = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}, "max_num_batched_tokens": 16}
    with Engines(tiny("granite"), after=record_votes, **flags) as engines:
        engines.generate([request([1, 2], 20), request(random_prompt(14 + 3 * 15 + 4), 2)])
        votes = engines.call(lambda engine: engine.votes)
    assert [vote.asked for vote in votes if vote.prompts and vote.decodes] == [0, 0, 0, 1]


def test_each_size_of_batch_has_its_own_depth():
    chooser = DepthChooser(5)
    simulate(chooser, 100, 1, 0.9, 0.05)
    simulate(chooser, 100, 64, 0.9, 2)
    assert chooser.depth == 0 and simulate(chooser, 40, 1, 0.9, 0.05) > 2


def test_synthetic_acceptance_has_the_mean_that_is_asked_for(drafted):
    folder, config = drafted("eagle3", "gpt_oss")
    synthetic = {
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.7,
    }
    batch = [request(prompt, 150, logprobs=None) for prompt in ([1, 2], [3])]
    with Engines(folder, speculative_config=config | synthetic) as engines:
        assert [len(result) for result in engines.generate(batch)] == [150, 150]
        totals = engines.call(lambda engine: engine.totals)
        (checked,) = engines.generate([request([1, 2])])
    assert_greedy_matches(oracle(folder), [1, 2], checked.tokens, checked.logprobs)
    assert 1 + sum(totals.accepted_by_position) / totals.drafts == pytest.approx(2.7, abs=0.04)
    assert totals.steps < 62
