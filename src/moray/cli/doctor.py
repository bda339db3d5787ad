"""`moray doctor`."""

import argparse
import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moray.config.engine import EngineConfig
from moray.errors import MorayError

if TYPE_CHECKING:
    from moray.actors.doctor import Examiners
    from moray.doctor.checks import Finding
    from moray.doctor.report import DoctorReport
    from moray.messages.hardware import GroupHardware

COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def register(subparsers: Any) -> None:
    summary = "check that this machine, or every node of a cluster, can run Moray"
    parser = subparsers.add_parser("doctor", help=summary, description=f"{summary}; exits with 1 if a check fails")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="check this Ray cluster, or `auto` for the local one")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda (default: cuda if there are GPUs)")
    parser.add_argument("--all2all-backend", metavar="NAME", help="check what it needs; with --full, run only this one")
    parser.add_argument("--gpus-per-rank", metavar="SHARE", help="0.5 puts two ranks on each GPU (default: 1)")
    parser.add_argument("--expert-parallel-size", metavar="RANKS", help="of the group to check (default: all GPUs)")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--skip-all2all", action="store_true", help="send nothing between ranks")
    depth.add_argument("--full", action="store_true", help="also check and time each transport, and write a report")
    parser.add_argument("--report", type=Path, metavar="FILE", help="of --full (default: moray-doctor-DATE-TIME.json)")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each step (default: 120)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not 0 < args.timeout < 1e6:
        raise MorayError("--timeout must be a positive number of seconds")
    if args.report and not args.full:
        raise MorayError("--report needs --full")
    shared_with_serve = ("ray_address", "device", "all2all_backend", "gpus_per_rank", "expert_parallel_size")
    given = {name: getattr(args, name) for name in shared_with_serve}
    config = EngineConfig.parse({"model": "none"} | {name: value for name, value in given.items() if value})
    path = _writable(args.report or Path(time.strftime("moray-doctor-%Y%m%d-%H%M%S.json"))) if args.full else None

    from moray.doctor.checks import Finding
    from moray.doctor.report import DoctorReport

    report = DoctorReport(config.model_dump(include=set(given)) | {"timeout": args.timeout})
    try:
        (_cluster if config.ray_address else _machine)(config, args, report)
    except BaseException as error:
        report.findings.setdefault("cluster", []).append(Finding("doctor", "failed", f"it stopped early: {error!r}"))
        raise
    finally:
        if path:
            report.write(path)
            print(f"The report is in {path}", file=sys.stderr)
    if args.json:
        print(json.dumps(report.summary()))
    else:
        _show(report.findings)
    if not report.ok:
        sys.exit(1)


def _writable(path: Path) -> Path:
    try:
        path.open("a").close()
    except OSError as error:
        raise MorayError(f"cannot write the report to {path}: {error.strerror}. Name another --report") from None
    return path


def _machine(config: EngineConfig, args: argparse.Namespace, report: "DoctorReport") -> None:
    from moray.doctor.checks import Needs, examine, examine_layout
    from moray.doctor.facts import gather, local_hardware

    facts = report.facts["this machine"] = gather()
    cuda = config.settle(len(facts.gpus) or facts.gpu_devices).device == "cuda"
    findings = report.findings["this machine"] = examine(facts, Needs(cuda, config.all2all_backend, len(facts.gpus)))
    if cuda and facts.gpus:
        ranks = config.expert_parallel_size or len(facts.gpus) * config.ranks_per_gpu
        findings += examine_layout(local_hardware("cuda", ranks), config.all2all_backend)
    if not args.skip_all2all and (facts.gpus or not cuda):
        from moray.actors.cluster.connection import connect
        from moray.actors.doctor import Examiners

        with connect(config), closing(Examiners(args.timeout)) as examiners:
            examiners.survey(report)
            hardware = examiners.group(cuda, config.ranks_per_gpu, config.expert_parallel_size)
            _run_ranks(examiners, hardware, config, args, report, findings)


def _cluster(config: EngineConfig, args: argparse.Namespace, report: "DoctorReport") -> None:
    from moray.actors.cluster.connection import connect
    from moray.actors.doctor import Examiners
    from moray.doctor.checks import Needs

    with connect(config), closing(Examiners(args.timeout)) as examiners:
        cuda = config.settle(sum(node.gpus for node in examiners.nodes)).device == "cuda"
        examiners.survey(report)
        hardware = examiners.group(cuda, config.ranks_per_gpu, config.expert_parallel_size)
        report.findings |= examiners.examine(Needs(cuda, config.all2all_backend), hardware)
        if not args.skip_all2all:
            _run_ranks(examiners, hardware, config, args, report, report.findings["cluster"])


def _run_ranks(
    examiners: "Examiners",
    hardware: "GroupHardware",
    config: EngineConfig,
    args: argparse.Namespace,
    report: "DoctorReport",
    findings: list["Finding"],
) -> None:
    from moray.doctor.checks import Finding
    from moray.doctor.transports import transports_named

    report.hardware = hardware if hardware.ranks else None
    findings.append(examiners.try_all2all(hardware))
    if not args.full:
        return
    if len(hardware.ranks) < 2:
        detail = f"a transport needs two ranks, and there is room for {len(hardware.ranks)}"
        findings.append(Finding("transports", "failed", detail, "On a single GPU, add --gpus-per-rank 0.5."))
        return
    for backend in transports_named(config.all2all_backend):
        outcome = examiners.try_transport(backend, hardware)
        report.transports.append(outcome)
        findings.append(outcome.finding(required=config.all2all_backend != "auto"))
        if outcome.result != "not run":
            print(f"{backend.name} {outcome.result} after {outcome.seconds:.0f} s", file=sys.stderr)


def _show(report: dict[str, list["Finding"]]) -> None:
    console = Console(markup=False, highlight=False)
    for node, findings in report.items():
        console.print(node, style="bold")
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(max_width=24, overflow="fold")
        table.add_column(overflow="fold")
        for check, level, detail, fix in findings:
            table.add_row(Text(f"  {level}", COLOURS[level]), check, f"{detail}\nFix: {fix}" if fix else detail)
        console.print(table)
