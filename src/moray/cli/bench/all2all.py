"""`moray bench all2all`."""

import argparse
import json
from typing import Any, get_args

from moray.config.engine import EngineConfig
from moray.errors import MorayError

TOKEN_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
FORMATS = [name for name in get_args(EngineConfig.model_fields["dispatch_format"].annotation) if name != "auto"]


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("all2all", help="dispatch and combine on one GPU, in a CUDA graph: microseconds")
    for flag, default, meaning in (
        ("--hidden", 7168, "values in a token"),
        ("--experts", 256, "in all"),
        ("--top-k", 8, "experts for each token"),
        ("--streams", 4, "also time nvshmem's kernels with this many ranks as streams of one process"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning}; default: %(default)s")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKEN_COUNTS, help="of a rank; default: %(default)s")
    parser.add_argument("--dispatch-format", choices=FORMATS, default="fp8")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    sizes = {
        "--hidden": arguments.hidden,
        "--experts": arguments.experts,
        "--top-k": arguments.top_k,
        "--streams": arguments.streams,
        "--tokens": min(arguments.tokens),
    }
    for flag, size in sizes.items():
        if size < 1:
            raise MorayError(f"{flag} must be positive, not {size}")
    if arguments.top_k > arguments.experts:
        raise MorayError(f"--top-k {arguments.top_k} is more than the {arguments.experts} experts")
    if arguments.streams > 8 or arguments.experts % arguments.streams:
        raise MorayError(f"--streams must be at most 8 and divide the {arguments.experts} experts")
    from moray.bench.all2all import All2allWorkload, bench_all2all

    shape = (arguments.hidden, arguments.experts, arguments.top_k)
    result = bench_all2all(
        All2allWorkload(*shape, arguments.dispatch_format, tuple(arguments.tokens)), arguments.streams
    )
    print(json.dumps(result) if arguments.json else table(result))


def table(result: dict[str, Any]) -> str:
    lines = [
        "hidden {hidden}, top {top_k} of {experts}, {dispatch_format} dispatch, on {device}".format(**result),
        f"{'microseconds at tokens':<40}" + "".join(f"{tokens:8}" for tokens in result["tokens"]),
    ]
    for name, times in result["microseconds"].items():
        lines.append(f"{name:<40}" + "".join(f"{time:8.1f}" for time in times))
    if result["ratio"]:
        lines.append(f"{'nvshmem over the faster DeepEP row':<40}" + "".join(f"{x:8.2f}" for x in result["ratio"]))
    return "\n".join([*lines, *(f"{name} was left out: {why}" for name, why in result["left_out"].items())])
