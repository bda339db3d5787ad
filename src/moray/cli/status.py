"""`moray status`: a running server's model, queues and ranks, and its experts' load as a heat map."""

import argparse
import http.client
import json
import math
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moray.errors import MorayError
from moray.messages.status import describe_backends, describe_passed_over

SHADES = {False: "·░▒▓█", True: ".-=+#"}  # by whether the terminal is limited to ASCII
COLOURS = ("blue", "cyan", "green", "yellow", "red")
RANK_LEVELS = (0.8, 0.95, 1.05, 1.2)
EXPERT_LEVELS = (0.25, 0.75, 1.5, 2.5)
"""Where one shade ends and the next begins, in multiples of the layer's mean load."""


def register(subparsers: Any) -> None:
    summary = "show a running server's model, queues and ranks, and the load on its experts"
    parser = subparsers.add_parser("status", help=summary, description=summary)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the server's API key (default: $MORAY_API_KEY)")
    parser.add_argument("--save-placement", type=Path, metavar="FILE", help="save a group's present placement")
    parser.add_argument("--group", type=int, default=0, metavar="N", help="the group to save (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the server's answer as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    status = _fetch(args.url, args.api_key or os.environ.get("MORAY_API_KEY"))
    if args.save_placement:
        _save_placement(status["groups"], args.group, args.save_placement)
    if args.json:
        print(json.dumps(status))
        return
    console = Console(markup=False, highlight=False)
    _show_summary(console, status)
    if error := status.get("error"):
        console.print(f"Error: {error}")
    if not status["groups"]:
        console.print("The server has no expert groups yet.")
    for index, group in enumerate(status["groups"]):
        _show_group(console, index, group)


def _fetch(base: str, key: str | None) -> dict[str, Any]:
    base = (base if "://" in base else f"http://{base}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise MorayError(f"--url must begin with http:// or https://, and is {base}")
    if key and not (key.isascii() and key.isprintable()):
        raise MorayError("the API key must be printable ASCII")
    try:
        request = urllib.request.Request(f"{base}/moray/status")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=30) as response:
            body = response.read()
    except urllib.error.HTTPError as error:
        if error.code == 401:
            problem = "refused the API key" if key else "wants an API key"
            raise MorayError(f"{base} {problem}: give --api-key or set MORAY_API_KEY") from None
        if error.code == 403:
            raise MorayError(f"{base} answered 403: if it listens on loopback, see its --allowed-hosts") from None
        raise MorayError(f"{base}/moray/status answered {error.code} {error.reason}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MorayError(f"no answer from {base} ({getattr(error, 'reason', error)}): is --url right?") from None
    try:
        status: dict[str, Any] = json.loads(body)
        if all({"state", "placement_version", "ranks"} <= group.keys() for group in status["groups"]):
            return status
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise MorayError(f"{base} answered, but not as a Moray server does")


def _save_placement(groups: list[dict[str, Any]], index: int, path: Path) -> None:
    import numpy as np

    from moray.eplb.files import write_placement

    if not 0 <= index < len(groups):
        raise MorayError(f"--group {index} does not exist: the server has {len(groups)}, numbered from 0")
    if not groups[index].get("eplb"):
        raise MorayError(f"group {index} is {groups[index]['state']}, and has no placement to save")
    write_placement(path, np.array(groups[index]["eplb"]["placement"]))


def _show_summary(console: Console, status: dict[str, Any]) -> None:
    if model := status.get("model"):
        commit = f" at commit {status['commit']}" if status["commit"] else ""
        length = f", for requests of up to {status['max_model_len']:,} tokens" if status["max_model_len"] else ""
        console.print(f"{model}{commit}: {status['state']}{length}", style="bold", soft_wrap=True)
    if ranks := [rank for group in status["groups"] for rank in group["ranks"] if "running" in rank]:
        running, waiting = (sum(rank[count] for rank in ranks) for count in ("running", "waiting"))
        fullest = max(rank["kv_usage"] for rank in ranks)
        console.print(
            f"Sequences: {running:,} running, {waiting:,} waiting. The fullest KV cache is {fullest:.0%} used."
        )
    if scaling := status.get("autoscaling"):
        waits = ", and waits for nodes" if scaling["waiting_for_nodes"] else ""
        bounds = f"{scaling['min_groups']} to {scaling['max_groups']} expert groups"
        console.print(f"Autoscaling keeps {bounds}. It wants {scaling['wanted_groups']}{waits}.")


def _show_group(console: Console, index: int, group: dict[str, Any]) -> None:
    console.print(f"Group {index}: {group['state']}, placement version {group['placement_version']}", style="bold")
    if "expert_kernels" in group:  # known once the group has served
        console.print(f"It runs {describe_backends(group)}.")
        for line in describe_passed_over(group["passed_over"]):
            console.print(f"It {line}.")
    if tokens := group.get("kv_cache_tokens"):
        states = f" and {group['state_slots']:,} recurrent states" if "state_slots" in group else ""
        console.print(f"Each rank's KV cache holds {tokens:,} tokens{states}.")
    eplb = group.get("eplb")
    totals = [sum(column) for column in zip(*eplb["rank_load"], strict=True)] if eplb else []
    loads = dict(zip(eplb["ranks"], totals, strict=True)) if eplb and any(totals) else {}
    console.print(_rank_table(group, loads))
    if lost := group.get("lost_ranks"):
        console.print(f"Lost ranks, {len(lost)} of {group['size']}: {', '.join(map(str, lost))}", style="bold red")
    if restarts := group.get("restarts"):
        console.print(f"Recoveries: {restarts}, with {group['recovery_seconds']:.1f} s of pauses in all.")
    if failure := group.get("last_failure"):
        console.print(f"Last failure: {failure}")
    if not eplb:
        return
    if eplb["enabled"]:
        console.print(
            f"Balancing is on{', and experts are moving' if eplb['migrating'] else ''}: {eplb['moves']} moves, "
            f"{eplb['bytes'] / 2**20:,.1f} MiB, {sum(eplb['failures'].values())} failed transfers."
        )
    else:
        console.print("Balancing is off.")
    if not any(totals):
        console.print("No tokens have been routed yet.")
        return
    console.print(
        f"Balance over the last {eplb['window_steps']} steps: {eplb['balance']:.3f} as served, "
        f"{eplb['expected_balance']:.3f} by the present placement."
    )
    _show_heat_map(console, eplb["rank_load"], eplb["expert_load"])


def _rank_table(group: dict[str, Any], loads: dict[int, float]) -> Table:
    """A lost rank keeps its row, which shows its replacement once there is one."""
    ranks = {rank["rank"]: rank for rank in group["ranks"]}
    for number in group.get("lost_ranks", []):
        replacement = ranks.get(number)
        ranks[number] = replacement | {"state": "replacing"} if replacement else {"rank": number, "state": "lost"}
    columns = ("rank", "state", "node", "device", "pid", "running", "waiting")
    table = Table(*columns, "KV use", "load", box=None, pad_edge=False)
    for number, rank in sorted(ranks.items()):
        cache = f"{rank['kv_usage']:.0%}" if "kv_usage" in rank else None
        share = f"{loads[number] / sum(loads.values()):.1%}" if number in loads else None
        cells = [*(rank.get(column) for column in columns), cache, share]
        table.add_row(*("-" if cell is None else str(cell) for cell in cells))
    return table


def _show_heat_map(console: Console, ranks: list[list[float]], experts: list[list[float]]) -> None:
    """A row for each layer. When ranks or experts outnumber the columns, a cell shows the busiest of several."""
    shades = SHADES[console.options.ascii_only]
    room = max(console.width - len("layer  balance  ") - 2, 16)
    rank_cells = _cells(ranks, RANK_LEVELS, room // 2, shades)
    left = max(len(rank_cells[0]), len("ranks"))
    expert_cells = _cells(experts, EXPERT_LEVELS, room - left, shades)
    console.print(f"\nlayer  balance  {'ranks':{left}}  experts", style="bold")
    for layer, load in enumerate(ranks):
        balance = f"{fmean(load) / max(load):.3f}" if any(load) else "-"
        rank_cells[layer].align("left", left)
        console.print(Text.assemble(f"{layer:5}  {balance:>7}  ", rank_cells[layer], "  ", expert_cells[layer]))
    console.print("In multiples of the layer's mean:")
    for name, levels in (("ranks", RANK_LEVELS), ("experts", EXPERT_LEVELS)):
        legend = Text(f"  {name:8}")
        for shade, colour, level in zip(shades, COLOURS, [*levels, ""], strict=True):
            legend.append(shade * 2, colour).append(f" {level} " if level else "")
        console.print(legend)


def _cells(loads: list[list[float]], levels: Sequence[float], room: int, shades: str) -> list[Text]:
    """For each layer, a row of shaded cells that is at most `room` characters wide."""
    count = len(loads[0])
    per_cell = math.ceil(count / room)
    width = 2 if 2 * count <= room else 1
    rows = []
    for load in loads:
        row, mean = Text(), fmean(load)
        for start in range(0, count, per_cell):
            busiest = max(load[start : start + per_cell])
            level = sum(busiest > edge * mean for edge in levels)
            row.append(shades[level] * width, COLOURS[level])
        rows.append(row)
    return rows
