"""How the host's work for a step grows. These tests count it, and timing_scaling.py times it."""

from functools import cache

import pytest

from tests.scheduler.decode_steps import BASE, BATCH, CONTEXT, QUEUE, STEPS, Load, memory, serve
from tests.work import counting_work

SMALL = Load(running=64)  # counting slows every line down


@cache
def work(load):
    """Of `STEPS` decode steps."""
    step = serve(load)
    step()  # the first allocates the buffers
    with counting_work() as counted:
        for _ in range(STEPS):
            step()
    print(f"\n{load}: {counted}")
    return counted


def test_ten_times_the_batch_is_ten_times_the_work():
    small, large = work(SMALL), work(SMALL._replace(running=10 * SMALL.running))
    assert large.lines <= 10 * small.lines
    assert large.allocated < 11 * small.allocated  # Python allocates no integer up to 256, which favours the smaller


def test_a_hundred_times_the_queue_adds_no_work():
    short, long = work(SMALL), work(SMALL._replace(waiting=100 * SMALL.waiting))
    assert long.lines < 1.01 * short.lines
    assert long.allocated < 1.1 * short.allocated


def test_ten_times_the_context_adds_only_longer_page_tables():
    short, long = work(SMALL), work(SMALL._replace(context=10 * SMALL.context))
    assert long.lines < 1.1 * short.lines
    assert long.allocated < 3 * short.allocated


@pytest.mark.parametrize("load", [BATCH, QUEUE, CONTEXT], ids=["batch", "queue", "context"])
def test_ten_times_the_load_takes_at_most_ten_times_the_memory(load):
    assert memory(load) < 10 * memory(BASE)
