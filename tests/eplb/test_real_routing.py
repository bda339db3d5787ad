"""Plans for Granite's routing on 8 ranks of 5 slots, made on one half of a trace and scored on the other.

`pytest -s` prints the mean figures.
"""

from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from moray.eplb import plan_placement
from moray.eplb.files import read_trace
from moray.eplb.placement import arrivals, initial_placement
from tests.eplb.tables import score

UNPLANNED = initial_placement(24, 32, 8, 8)
TEXTS = {path.stem: path for path in sorted((Path(__file__).parent / "traces").glob("*.npz"))}
SAMPLE_TOKENS, SEQUENCE_TOKENS = 48, 512


class Outcome(NamedTuple):
    """Of a plan that follows a change of traffic."""

    balance: float
    moved: float
    """The share of the slots that the plan moves."""
    moved_again: float
    """The share that the next plan moves, although the text is still the same."""


def halves(path, samples=64):
    """The first and the second half of a text, each in so many samples. The traffic drifts between them."""
    return read_trace(path).reshape(2, samples, -1, 24, 32).sum(2)


def steady_halves(path):
    """The even and the odd sequences of a text, so that each half is typical of the other."""
    trace = read_trace(path)
    sequence = np.arange(len(trace)) * SAMPLE_TOKENS // SEQUENCE_TOKENS
    return trace[sequence % 2 == 0], trace[sequence % 2 == 1]


def from_scratch(samples, _current):
    """The usual balancer: spare slots go to the most load per copy, and copies, heaviest first, to the idlest rank."""
    table = np.empty_like(UNPLANNED)
    for load, layer in zip(samples.sum(0), table, strict=True):
        copies, busy, used = np.ones(32, int), np.zeros(8), np.zeros(8, int)
        for _ in range(8):
            copies[(load / copies).argmax()] += 1
        for expert in sorted(np.arange(32).repeat(copies), key=lambda expert: -load[expert] / copies[expert]):
            rank = np.where(used < 5, busy, np.inf).argmin()
            layer[rank, used[rank]] = expert
            used[rank] += 1
            busy[rank] += load[expert] / copies[expert]
    return table


def evaluate(plan, old, first, second):
    new = plan(first, old)
    return Outcome(score(second.sum(0), new), arrivals(old, new).mean(), arrivals(new, plan(second, new)).mean())


def every_change(plan, traces):
    """The outcome for each text, starting from the plan for each other text."""
    olds = [plan(first, UNPLANNED) for first, _ in traces]
    return [evaluate(plan, olds[before], *traces[after]) for before, after in permutations(range(len(traces)), 2)]


def mean(label, outcomes):
    result = Outcome(*np.mean(outcomes, 0))
    least, most = Outcome(*np.min(outcomes, 0)), Outcome(*np.max(outcomes, 0))
    print(
        f"\n{label}: balance {result.balance:.3f} (worst {least.balance:.3f}), "
        f"{result.moved:.1%} moved (at most {most.moved:.1%}), "
        f"then {result.moved_again:.1%} (at most {most.moved_again:.1%})"
    )
    return result


def test_steady_traffic_meets_the_aim():
    outcomes = every_change(plan_placement, [steady_halves(path) for path in TEXTS.values()])
    steady = mean("steady", outcomes)
    assert steady.balance >= 0.95 and steady.moved <= 0.21 and steady.moved_again <= 0.02
    assert min(outcome.balance for outcome in outcomes) >= 0.93
    assert max(outcome.moved for outcome in outcomes) <= 0.25
    assert max(outcome.moved_again for outcome in outcomes) <= 0.05


def test_the_mean_figures_when_traffic_drifts():
    traces = [halves(path) for path in TEXTS.values()]
    unbalanced = np.mean([score(second.sum(0), initial_placement(24, 32, 8)) for _, second in traces])
    print(f"\nwithout balancing: {unbalanced:.3f}")
    outcomes = every_change(plan_placement, traces)
    ours, usual = mean("drifting", outcomes), mean("from scratch", every_change(from_scratch, traces))
    assert ours.balance >= 0.925 and ours.moved <= 0.21 and ours.moved_again <= 0.05
    assert ours.balance > usual.balance + 0.02
    assert max(outcome.moved for outcome in outcomes) <= 0.25


@pytest.mark.parametrize(("before", "after"), [("math", "code"), ("code", "math")])
@pytest.mark.parametrize("samples", [1, 64])
def test_maths_and_code(test_data, before, after, samples):
    old = plan_placement(halves(test_data / "traces" / f"{before}.npz", samples)[0], UNPLANNED)
    served, moved, unchanged = evaluate(plan_placement, old, *halves(test_data / "traces" / f"{after}.npz", samples))
    assert served >= 0.93 and moved <= 0.25 and unchanged <= 0.05


@pytest.mark.parametrize(("samples", "lead"), [(1, -0.015), (16, 0), (64, 0)])
def test_the_usual_balance_for_a_fraction_of_the_moves(samples, lead):
    traces = [halves(path, samples) for path in TEXTS.values()]
    leads = []
    for (earlier, _), trace in zip(np.roll(traces, 1, 0), traces, strict=True):
        ours, usual = (evaluate(plan, plan(earlier, UNPLANNED), *trace) for plan in (plan_placement, from_scratch))
        assert ours.moved <= 0.25 and ours.moved_again < usual.moved_again / 4
        leads.append(ours.balance - usual.balance)
    assert min(leads) > lead and np.mean(leads) > 0


def test_a_plan_overwrites_at_most_a_quarter_of_the_slots():
    first = halves(TEXTS["polish"], 16)[0]
    for path in TEXTS.values():
        old = plan_placement(halves(path, 16)[0], UNPLANNED)
        new = plan_placement(first, old)
        assert arrivals(new, old).mean() <= 0.25
        assert score(first.sum(0), new) > 0.95
