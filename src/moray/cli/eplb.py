"""`moray eplb replay`: what expert load balancing would gain on recorded load."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from moray.errors import MorayError

BAR_WIDTH = 30


def register(subparsers: Any) -> None:
    actions = subparsers.add_parser("eplb", help="study expert load balancing").add_subparsers(
        required=True, metavar="COMMAND"
    )
    summary = "show what balancing would gain on a recorded trace"
    parser = actions.add_parser("replay", help=summary, description=summary)
    add = parser.add_argument
    add("traces", nargs="+", type=Path, metavar="TRACE", help="an npz file; several are played one after another")
    add("--ranks", "--expert-parallel-size", type=_at_least(1), default=8, metavar="N", help="default: 8")
    add(
        "--redundant",
        "--num-redundant-experts",
        type=_at_least(0),
        default=0,
        metavar="N",
        help="slots per layer beyond one for each expert (default: 0)",
    )
    add("--windows", type=_at_least(2), default=2, metavar="N", help="plans per trace (default: 2)")
    add("--experts", type=_at_least(1), metavar="N", help="for a trace of expert ids (default: the highest id + 1)")
    add("--placement", metavar="FILE", help="start from this saved placement")
    add("--save-placement", type=Path, metavar="FILE", help="save the last placement, for a server to start from")
    add("--plot", type=Path, metavar="FILE", help="draw the result in a .png, .svg or .pdf file (needs matplotlib)")
    add("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def run(args: argparse.Namespace) -> None:
    from moray.config.eplb import EplbConfig
    from moray.eplb.files import of_one_model, pad_layers, read_trace, saved_placement, write_placement
    from moray.eplb.placement import check_model, initial_placement, with_layers
    from moray.eplb.plot import check_plot, plot
    from moray.eplb.replay import cut, replay

    if args.plot:
        check_plot(args.plot)
    for output in filter(None, (args.save_placement, args.plot)):
        if output.resolve() in [path.resolve() for path in args.traces]:
            raise MorayError(f"{output} is a trace that is being replayed, and would be overwritten")
    traces = [read_trace(path, args.experts) for path in args.traces]
    layers, experts = traces[0].shape[1:]
    for path, trace in zip(args.traces, traces, strict=True):
        if not of_one_model(trace.shape[1:], (layers, experts)):
            raise MorayError(
                f"{path} has {trace.shape[1]} layers of {trace.shape[2]} experts, and {args.traces[0]} has {layers} "
                f"of {experts}; if they come from one model, give --experts"
            )
    if args.redundant > experts * (args.ranks - 1):
        raise MorayError(f"--redundant {args.redundant} is more than a copy of all {experts} experts on every rank")
    config = EplbConfig(num_redundant_experts=args.redundant, placement_file=args.placement or None)
    first, layers = saved_placement(config, args.ranks), max(trace.shape[1] for trace in traces)
    if first is None:
        first = initial_placement(layers, experts, args.ranks, args.redundant)
    elif of_one_model((len(first), int(first.max()) + 1), (layers, experts)):
        layers = max(layers, len(first))
        first = with_layers(first, layers)
    check_model(first, layers, experts)
    traces = [pad_layers(trace, layers) for trace in traces]
    loads = [
        part for path, trace in zip(args.traces, traces, strict=True) for part in cut(path.name, trace, args.windows)
    ]
    windows, last = replay(loads, first)

    slots = first[0].size
    title = f"{layers} layers of {experts} experts in {slots} slots on {args.ranks} ranks"
    if args.plot:
        plot(windows, title, args.plot)
    if args.save_placement:
        write_placement(args.save_placement, last)
    result = {"layers": layers, "experts": experts, "ranks": args.ranks, "slots": slots}
    # No plan precedes the first window, so it says nothing of the gain.
    result |= {
        "static_balance": fmean(window.static_balance for window in windows[1:]),
        "balance": fmean(window.balance for window in windows[1:]),
        "windows": [asdict(window) for window in windows],
    }
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        _show(title, result)


def _show(title: str, result: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    done, gained = ("#", "+") if console.options.ascii_only else ("█", "▒")
    table = Table("window", "without", "with", "moved", "balance, 0 to 1", box=None, pad_edge=False)
    for window in result["windows"]:
        without, with_ = window["static_balance"], window["balance"]
        bar = done * round(BAR_WIDTH * min(without, with_))
        bar = bar.ljust(round(BAR_WIDTH * with_), gained)
        bar = bar.ljust(BAR_WIDTH, ".")
        table.add_row(window["name"], f"{without:.3f}", f"{with_:.3f}", f"{window['moved']:5.1%}", bar)
    console.print(title, table, sep="\n")
    console.print(
        f"After the first window: balance {result['static_balance']:.3f} without, {result['balance']:.3f} with."
    )
