"""`moray bench engine`."""

import argparse
import json
from typing import Any

from moray.bench.workloads import WORKLOAD_HELP, read_workloads
from moray.cli.flags import add_flags, read_config
from moray.config.engine import EngineConfig
from moray.errors import MorayError


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("engine", help="offline generation through the whole engine, in tokens a second")
    add_flags(parser, EngineConfig)
    parser.add_argument("--workload", action="append", help=WORKLOAD_HELP)
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="runs of each workload. Default: 3")
    parser.add_argument("--json", action="store_true", help="print one JSON row")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments, EngineConfig)
    workloads = read_workloads(arguments.workload)
    if arguments.repeats < 1:
        raise MorayError("--repeats must be at least 1")
    from moray.bench.engine import bench_engine

    row = bench_engine(config, workloads, arguments.repeats)
    if arguments.json:
        print(json.dumps(row))
        return
    print(f"{row['model']}, ready in {row['start_up_s']} s")
    if row["lone_rank_all2all"]:
        print(f"one rank through {row['transport']}: a group's kernels, graphs and vote, but no link and no peer")
    print(
        f"logprobs are off by {row['logprob_error']} of their spread, {row['logprob_error_p99']} at the 99th percentile"
    )
    width = max(map(len, workloads))
    for name, rate in row["tokens_per_s"].items():
        print(f"{name:>{width}} {rate:12,.1f} tokens/s")
