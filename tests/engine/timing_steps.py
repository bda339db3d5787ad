"""The time of a decode step, for the scripts that hold one rank against its limits."""

import time

STEPS = 200


def progress(engine):
    """Read on the engine's thread, since its outputs can reach this process late."""
    return time.perf_counter(), [sequence.computed for sequence in engine.scheduler.running.values()]


def time_decode(engines, requests, settling, meanwhile=lambda: None):
    """The seconds of a step once each has `settling` tokens, and their mean length by then. It then aborts them."""
    engines.submit(requests)
    for one in requests:
        engines.outputs(one, settling)
    start, before = engines.call(progress)
    engines.outputs(requests[0], len(engines.outputs(requests[0], 1)) + STEPS)
    stop, after = engines.call(progress)
    meanwhile()
    engines.abort([one.id for one in requests])
    count = len(requests)
    assert len(before) == len(after) == count
    return (stop - start) * count / (sum(after) - sum(before)), (sum(before) + sum(after)) // (2 * count)
