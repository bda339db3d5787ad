"""The host's time and memory for a decode step, by load: `python -m tests.scheduler.timing_scaling`.

Unlike the counts of test_scaling.py, a time also shows loops inside C that allocate nothing.
"""

import time

from tests.scheduler.decode_steps import BASE, BATCH, CONTEXT, QUEUE, STEPS, Load, memory, serve

ROUNDS = 5
TEN_BASES = Load(schedulers=10)
"""It steps as many sequences as `BATCH`, so the host's caches favour neither."""


def main():
    steps = {load: serve(load) for load in (BASE, BATCH, TEN_BASES, QUEUE, CONTEXT)}
    times = {load: [] for load in steps}
    for _ in range(ROUNDS):
        for load, step in steps.items():  # they take turns, as a host's speed drifts
            began = time.thread_time()
            for _ in range(STEPS):
                step()
            times[load].append((time.thread_time() - began) / STEPS)
    for load in steps:
        print(f"{load}: {min(times[load]) * 1e3:.2f} ms, {memory(load) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
