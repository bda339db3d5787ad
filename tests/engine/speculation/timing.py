"""What drafters gain or cost, against the same engine without one.

    python -m tests.engine.speculation.timing FOLDER -sc '{"method": "ngram"}' --flags '{"kv_cache_memory_bytes": "9G"}'

A change of 3% is smaller than the difference between two cards, or between two minutes on a busy host. So one engine
for each setting stays on the same card, and they take turns at the timer of `moray bench engine`.
"""

import argparse
import gc
import json
import multiprocessing
import time
from contextlib import ExitStack
from statistics import median

from moray.bench.engine import WorkloadTimer, bench_flags, prompt_ids
from moray.bench.workloads import read_workloads
from moray.config.engine import EngineConfig
from moray.llm import LLM

CONTEXT = multiprocessing.get_context("spawn")


def answer(pipe, config, workloads):
    """Gives the rate of each workload that arrives, until None does."""
    with LLM(**bench_flags(config, workloads), use_tqdm_on_load=False) as llm:
        timer = WorkloadTimer(llm, prompt_ids(config))
        gc.freeze()
        pipe.send("ready")
        for workload, warms_up in iter(pipe.recv, None):
            pipe.send(timer.seconds(workload.cut(8)) if warms_up else timer.rate(workload))


def start(stack, config, workloads):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=answer, args=(theirs, config, workloads))
    process.start()
    stack.callback(process.join)
    return ours


def ask(pipe, workload, warms_up=False):
    pipe.send((workload, warms_up))
    return pipe.recv()


def compare(pipes, workload, repeats, seconds):
    """Each engine's rates. Another one goes first in each round."""
    rates = [[] for _ in pipes]
    for pipe in pipes:
        ask(pipe, workload, warms_up=True)
    end = time.monotonic() + seconds * len(pipes)
    while (rounds := len(rates[0])) < repeats or time.monotonic() < end:
        for turn in range(len(pipes)):
            index = (rounds + turn) % len(pipes)
            rates[index].append(ask(pipes[index], workload))
    return rates


def describe(rates, plain):
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) {median(rates) / median(plain) - 1:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("-sc", type=json.loads, action="append", required=True, help="may be repeated")
    parser.add_argument("--flags", type=json.loads, default={}, help="settings of every engine")
    parser.add_argument("--workload", action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="a short workload is repeated for this long")
    args = parser.parse_args()

    workloads = read_workloads(args.workload)
    flags = {"model": args.folder} | args.flags
    configs = [EngineConfig.parse(flags | {"speculative_config": drafter}) for drafter in [None, *args.sc]]
    with ExitStack() as stack:
        pipes = [start(stack, config, workloads) for config in configs]
        for pipe in pipes:
            stack.callback(pipe.send, None)
        for pipe in pipes:
            pipe.recv()
        for name, workload in workloads.items():
            rates = compare(pipes, workload, args.repeats, args.seconds)
            print(f"{name}, {len(rates[0])} runs:", " | ".join(describe(own, rates[0]) for own in rates), flush=True)


if __name__ == "__main__":
    main()
