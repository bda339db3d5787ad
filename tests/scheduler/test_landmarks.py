"""Windows whose pages outweigh the full groups' must not push earlier conversations out of the prefix cache."""

import random

import pytest

from moray.scheduler.pages import AttentionWindow
from moray.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import Simulation


def hits(prompts, *, bulky):
    """One at a time, through a pool that holds all their lasting pages, and a fraction of their windows'."""
    windows = [AttentionWindow(32, bulky=bulky), AttentionWindow(128, True, bulky), AttentionWindow(8, bulky=bulky)]
    scheduler = Scheduler(1200, 256, 4, prefix_caching=True, attention_windows=(AttentionWindow(), *windows * 2))
    simulation, found = Simulation(scheduler, True), []
    for prompt in prompts:
        sequence = simulation.add(prompt, 40)
        while not sequence.done:
            simulation.step()
        found.append(sequence.cached_tokens)
    return found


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
