"""When outputs are published, on simulated steps. Times are in milliseconds."""

from itertools import pairwise

import pytest

from moray.engine.pacer import LONGEST_HOLD, PublishPacer

STEPS = 200


def simulate(device, host, ray):
    """When each publication happened, and when the last step ended. Ray's work fills the host's wait, or delays it."""
    pacer, now, done, owed, published = PublishPacer(), 1000.0, 1000.0, 0.0, []
    for _ in range(STEPS):
        now += host + owed
        owed, done = 0, max(done + device, now)
        if not pacer.holds(now / 1000):
            pacer.published(now / 1000)
            published.append(now)
            owed = max(ray - (done - now), 0)
        pacer.collected(done / 1000, waited=done > now)
        now = done
    return published, now - 1000


@pytest.mark.parametrize(("device", "host"), [(1.5, 0.6), (3, 1.5), (20, 19), (10, 20)])
def test_each_step_is_published_if_there_is_time_for_that_or_steps_are_long(device, host):
    published, _ = simulate(device, host, 0.8)
    assert len(published) == STEPS


def test_a_busy_host_publishes_less_often_and_keeps_the_device_at_work():
    published, elapsed = simulate(2.8, 1.6, 1.6)
    assert STEPS / 3 < len(published) < STEPS and elapsed == pytest.approx(STEPS * 2.8)


def test_no_output_waits_for_long_on_a_host_that_is_always_behind():
    published, _ = simulate(1, 2, 1)
    assert len(published) < STEPS / 3
    assert max(later - earlier for earlier, later in pairwise(published)) <= 1000 * LONGEST_HOLD + 2
