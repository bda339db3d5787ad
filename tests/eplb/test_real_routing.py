"""Plans for Granite's routing on 8 ranks of 5 slots, made on a trace's first half and scored on its second."""

from pathlib import Path

import numpy as np
import pytest

from moray.eplb import plan_placement
from moray.eplb.files import read_trace
from moray.eplb.placement import arrivals, initial_placement
from tests.eplb.tables import score

UNPLANNED = initial_placement(24, 32, 8, 8)
TEXTS = {path.stem: path for path in sorted((Path(__file__).parent / "traces").glob("*.npz"))}
MISSED = ["chinese", "cmake-manual", "french", "mpl-lgpl", "perl", "russian", "spanish"]
"""Their halves differ too much: docs/eplb.md has the figures."""


def halves(path, samples=64):
    return read_trace(path).reshape(2, samples, -1, 24, 32).sum(2)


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


def trial(plan, old, first, second):
    """Balance and the share moved after a change to this traffic, and the share moved when it goes on."""
    new = plan(first, old)
    return score(second.sum(0), new), arrivals(old, new).mean(), arrivals(new, plan(second, new)).mean()


def trials(plan, paths, samples):
    """For each text, a trial from the plan for each other text."""
    traces = {name: halves(path, samples) for name, path in paths.items()}
    olds = {name: plan(first, UNPLANNED) for name, (first, _) in traces.items()}
    return {
        name: np.array([trial(plan, old, *trace) for other, old in olds.items() if other != name]).T
        for name, trace in traces.items()
    }


@pytest.mark.parametrize(("before", "after"), [("math", "code"), ("code", "math")])
@pytest.mark.parametrize("samples", [1, 64])
def test_maths_and_code(test_data, before, after, samples):
    old = plan_placement(halves(test_data / "traces" / f"{before}.npz", samples)[0], UNPLANNED)
    served, moved, unchanged = trial(plan_placement, old, *halves(test_data / "traces" / f"{after}.npz", samples))
    assert served >= 0.93 and moved <= 0.25 and unchanged <= 0.05


@pytest.mark.parametrize(("samples", "lead"), [(1, -0.015), (16, 0), (64, 0)])
def test_the_usual_balance_for_a_fraction_of_the_moves(samples, lead):
    traces = [halves(path, samples) for path in TEXTS.values()]
    leads = []
    for (earlier, _), trace in zip(np.roll(traces, 1, 0), traces, strict=True):
        ours, usual = (trial(plan, plan(earlier, UNPLANNED), *trace) for plan in (plan_placement, from_scratch))
        assert ours[1] <= 0.25 and ours[2] < usual[2] / 4
        leads.append(ours[0] - usual[0])
    assert min(leads) > lead and np.mean(leads) > 0


def test_a_plan_overwrites_at_most_a_quarter_of_the_slots():
    first = halves(TEXTS["polish"], 16)[0]
    for path in TEXTS.values():
        old = plan_placement(halves(path, 16)[0], UNPLANNED)
        new = plan_placement(first, old)
        assert arrivals(new, old).mean() <= 0.25
        assert score(first.sum(0), new) > 0.95


@pytest.mark.slow
def test_every_change_of_traffic(test_data):
    """Prints the table of docs/eplb.md."""
    paths = TEXTS | {name: test_data / "traces" / f"{name}.npz" for name in ("math", "code")}
    usual, summed = trials(from_scratch, paths, 1), trials(plan_placement, paths, 1)
    sampled = trials(plan_placement, paths, 64)
    sums = {name: halves(path).sum(1) for name, path in paths.items()}
    drifts = {name: np.abs(first - second).sum() / first.sum() / 2 for name, (first, second) in sums.items()}
    for name in sorted(paths, key=drifts.get):
        served, moved, unchanged = sampled[name]
        print(
            f"| {name} | {drifts[name]:.1%} | {score(sums[name][1], initial_placement(24, 32, 8)):.2f} "
            f"| {usual[name][0].mean():.3f} | {summed[name][0].mean():.3f} "
            f"| {served.mean():.3f} ({served.min():.3f} to {served.max():.3f}) "
            f"| {100 * moved.min():.0f} to {moved.max():.0%} | {unchanged.mean():.1%} |"
        )
    for label, results in ("from scratch", usual), ("sum", summed), ("samples", sampled):
        print(label, np.mean(list(results.values()), (0, 2)).round(3))
    assert max(moved.max() for _, moved, _ in sampled.values()) <= 0.25
    missed = [name for name, (served, _, same) in sampled.items() if served.mean() < 0.93 or same.mean() > 0.05]
    assert missed == MISSED
