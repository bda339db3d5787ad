"""Windows whose pages outweigh the full groups' must not push earlier conversations out of the prefix cache."""

import random

import pytest

from moray.scheduler.pages import AttentionWindow
from moray.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import Simulation


def simulate(*, bulky=True, step_tokens=256):
    """With a pool that holds all the prompts' lasting pages, and a fraction of their windows'."""
    windows = [AttentionWindow(32, bulky=bulky), AttentionWindow(128, True, bulky), AttentionWindow(8, bulky=bulky)]
    groups = (AttentionWindow(), *windows * 2)
    return Simulation(Scheduler(1200, step_tokens, 4, prefix_caching=True, attention_windows=groups), True)


def cached_tokens(simulation, prompt, max_tokens=40):
    sequence = simulation.add(prompt, max_tokens)
    while not sequence.done:
        simulation.step()
    return sequence.cached_tokens


def hits(prompts, *, bulky):
    simulation = simulate(bulky=bulky)
    return [cached_tokens(simulation, prompt) for prompt in prompts]


def text(length, seed):
    return random.Random(seed).choices(range(100), k=length)


@pytest.mark.parametrize(("bulky", "expected"), [(False, 0), (True, 1488)])
def test_a_conversation_goes_on_after_others(bulky, expected):
    assert hits([*(text(1500, seed) for seed in range(4)), text(1500, 0) + text(50, 9)], bulky=bulky)[-1] == expected


def test_a_shared_opening_hits_from_its_third_request_on_and_a_long_document_every_4096_tokens():
    others = [text(3000, 1)]
    assert (
        hits([one for seed in range(3) for one in [text(700, 0) + text(300, seed + 5), *others]], bulky=True)[4] == 688
    )
    assert hits([text(5000, 0), *others, text(4500, 0) + text(50, 9)], bulky=True)[-1] == 4096


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_requests_that_end_with_their_prompt_push_out_no_more_than_others(max_tokens):
    simulation = simulate(step_tokens=1024)
    for seed in range(6):
        cached_tokens(simulation, text(1000, seed), max_tokens)
    assert cached_tokens(simulation, text(1000, 0) + text(50, 9)) == 992


def test_a_cached_turn_starts_in_the_room_that_its_new_tokens_need():
    simulation = simulate(step_tokens=1024)
    pool = simulation.scheduler.pool
    cached_tokens(simulation, text(1500, 0))
    for _ in range(pool.free - 200):  # as running requests would; a whole chunk in each window would take 420 more
        pool.allocate()
    turn = simulation.add(text(1500, 0) + text(50, 9), 1)
    assert [chunk[:3] for chunk in simulation.scheduler.schedule()] == [(turn, 1488, 1550)]
