"""`moray doctor`."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moray.config.engine import EngineConfig
from moray.errors import MorayError

if TYPE_CHECKING:
    from moray.doctor.checks import Finding

COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def register(subparsers: Any) -> None:
    summary = "check that this machine, or every node of a cluster, can run Moray"
    parser = subparsers.add_parser("doctor", help=summary, description=f"{summary}; exits with 1 if a check fails")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="check this Ray cluster, or `auto` for the local one")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda (default: cuda if there are GPUs)")
    parser.add_argument("--all2all-backend", metavar="NAME", help="also check what this transport needs")
    parser.add_argument("--skip-all2all", action="store_true", help="send nothing between ranks")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each step (default: 120)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not 0 < args.timeout < 1e6:
        raise MorayError("--timeout must be a positive number of seconds")
    given = {name: getattr(args, name) for name in ("ray_address", "device", "all2all_backend")}
    config = EngineConfig.parse({"model": "none"} | {name: value for name, value in given.items() if value})
    report = (_cluster if config.ray_address else _machine)(config, args.timeout, all2all=not args.skip_all2all)
    failed = any(finding.level == "failed" for findings in report.values() for finding in findings)
    if args.json:
        rows = [{"node": node} | finding._asdict() for node, findings in report.items() for finding in findings]
        print(json.dumps({"version": 1, "ok": not failed, "findings": rows}))
    else:
        _show(report)
    if failed:
        sys.exit(1)


def _machine(config: EngineConfig, timeout: float, *, all2all: bool) -> dict[str, list["Finding"]]:
    from moray.doctor.checks import Needs, examine, examine_layout
    from moray.doctor.facts import gather, local_hardware

    facts = gather()
    cuda = config.device == "cuda" or (config.device == "auto" and bool(facts.gpus or facts.gpu_devices))
    findings = examine(facts, Needs(cuda, config.all2all_backend, len(facts.gpus)))
    if cuda and facts.gpus:
        findings += examine_layout(local_hardware("cuda", len(facts.gpus)), config.all2all_backend)
    if all2all and (facts.gpus or not cuda):
        from moray.actors.cluster import connect
        from moray.actors.doctor import try_all2all

        with connect(config):
            findings.append(try_all2all(cuda, timeout))
    return {"this machine": findings}


def _cluster(config: EngineConfig, timeout: float, *, all2all: bool) -> dict[str, list["Finding"]]:
    from moray.actors.cluster import connect
    from moray.actors.doctor import examine_cluster, nodes, try_all2all
    from moray.doctor.checks import Needs

    with connect(config):
        cuda = config.device == "cuda" or (config.device == "auto" and any(node.gpus for node in nodes()))
        report = examine_cluster(Needs(cuda, config.all2all_backend), timeout)
        if all2all:
            report["cluster"].append(try_all2all(cuda, timeout))
    return report


def _show(report: dict[str, list["Finding"]]) -> None:
    console = Console(markup=False, highlight=False)
    for node, findings in report.items():
        console.print(node, style="bold")
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for check, level, detail, fix in findings:
            table.add_row(Text(f"  {level}", COLOURS[level]), check, detail + (fix and f"\nFix: {fix}"))
        console.print(table)
