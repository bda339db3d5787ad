"""`moray bench layer`."""

import argparse
import json
from pathlib import Path
from typing import Any

from moray.errors import MorayError

TOKEN_COUNTS = (1, 8, 32, 128, 512, 2048, 8192)


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("layer", help="one MoE block on a GPU: microseconds, the floor, and the error")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="checkpoints; up to 8 layers are used")
    parser.add_argument("--quantization", choices=["fp8", "mxfp4", "nvfp4"], help="quantise 16-bit experts on load")
    parser.add_argument("--moe-activations", choices=["auto", "bf16", "fp8"], default="auto")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKEN_COUNTS, help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print one JSON row a checkpoint")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if min(arguments.tokens) < 1:
        raise MorayError(f"--tokens must be positive, not {min(arguments.tokens)}")
    for folder in arguments.folders:
        if not folder.is_dir():
            raise MorayError(f"{folder} is not a checkpoint folder")
    from moray.bench.layer import bench_layer, faults

    found = []
    for folder in arguments.folders:
        row = bench_layer(folder.resolve(), arguments.tokens, arguments.quantization, arguments.moe_activations)
        print(json.dumps(row) if arguments.json else table(row), flush=True)
        found += faults(row)
    if found:
        raise MorayError("; ".join(found))


def table(row: dict[str, Any]) -> str:
    lines = [
        f"{row['model']}: {row['weights']} weights, {row['activations']} activations, on {row['device']}",
        f"{'tokens':>8} {'time, us':>10} {'floor, us':>10} {'error':>8}",
    ]
    for tokens, time in row["microseconds"].items():
        lines.append(f"{tokens:8} {time:10.1f} {row['floor_microseconds'][tokens]:10.1f} {row['error'][tokens]:8.4f}")
    return "\n".join(lines)
