"""Stand-ins that let the CPU take the paths which a GPU takes."""

from moray.engine.sampling.sampler import Samples
from moray.messages.plan import StepPlan


def as_on_a_gpu(engine):
    """Small steps are padded to a bucket, and each step is queued before the last one's tokens arrive."""
    for rows in (1, 4, 8, 32):
        engine.runner.capture(StepPlan((rows,) * engine.group.size, engine.capacity, graph=True), lambda step: step)
    for rows in (16, 48) if engine.group.size == 1 else ():
        engine.runner.capture(StepPlan((rows,), engine.capacity, graph=True, mixed=True), lambda step: step)
    engine.eager_waits = False
    Samples.ready = lambda _: False
