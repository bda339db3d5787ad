"""`moray bench engine`."""

import argparse
import json
import re
from typing import Any

from moray.cli.flags import add_flags, read_config
from moray.config.engine import EngineConfig
from moray.errors import MorayError


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("engine", help="offline generation through the whole engine, in tokens a second")
    add_flags(parser, EngineConfig)
    parser.add_argument(
        "--workload",
        action="append",
        help="single, batch32, saturated, prefill, or REQUESTSxPROMPT/OUTPUT; may be repeated. Default: the first four",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON row")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments, EngineConfig)
    from moray.bench.engine import WORKLOADS, Workload, bench_engine

    workloads = {}
    for name in arguments.workload or WORKLOADS:
        if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)/([1-9]\d*)", name):
            workloads[name] = Workload(*map(int, sizes.groups()))
        elif name in WORKLOADS:
            workloads[name] = WORKLOADS[name]
        else:
            raise MorayError(f"--workload {name} is neither one of {', '.join(WORKLOADS)} nor like 32x128/512")
    row = bench_engine(config, workloads)
    if arguments.json:
        print(json.dumps(row))
        return
    print(f"{row['model']}, ready in {row['start_up_s']} s")
    for name, rate in row["tokens_per_s"].items():
        print(f"{name:>12} {rate:12,.1f} tokens/s")
