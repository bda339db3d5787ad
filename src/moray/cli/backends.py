"""`moray backends`."""

import argparse
import json
from typing import Any

from moray.errors import MorayError


def register(commands: Any) -> None:
    parser = commands.add_parser("backends", help="list transports, experts and formats, and what can run here")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--expert-parallel-size", type=int, default=2, metavar="RANKS", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.expert_parallel_size < 1:
        raise MorayError(f"--expert-parallel-size must be positive, not {arguments.expert_parallel_size}")
    found = survey(arguments.device, arguments.expert_parallel_size)
    if arguments.json:
        print(json.dumps(found))
        return
    print(f"For expert groups of {found['ranks']} on {found['device']}:")
    for kind, flag, formats in (
        ("transports", "--all2all-backend", "--dispatch-format"),
        ("experts", "--moe-backend", "weights/activations"),
    ):
        print(f"\n{flag:<24}{'runs here':<11}{'deterministic':<15}{'layouts':<27}{formats}")
        for row in found[kind]:
            usable, exact = ("yes" if row[key] else "no" for key in ("usable", "deterministic"))
            layouts = ", ".join(row["layouts"])
            print(f"{row['name']:<24}{usable:<11}{exact:<15}{layouts:<27}{', '.join(row['formats'])}")
            for obstacle in (*row["obstacles"], *row.get("missing_formats", {}).values()):
                print(f"  {obstacle}")
    print("\nA transport and a kind of experts work together if they share a layout.")


def survey(device: str, ranks: int) -> dict[str, Any]:
    import torch

    from moray.doctor.facts import local_hardware
    from moray.moe.entries import MoeBackend
    from moray.moe.table import DISPATCH_FORMATS, EXPERTS, TRANSPORTS

    gpu = torch.cuda.is_available()
    device = device.replace("auto", "cuda" if gpu else "cpu")
    hardware = local_hardware(device, ranks)

    def row(backend: MoeBackend, formats: list[str]) -> dict[str, Any]:
        obstacles = backend.obstacles(hardware)
        if device == "cuda" and not gpu:
            obstacles.append("torch sees no GPU on this machine")
        elif not obstacles:
            try:
                backend.load()
            except MorayError as error:
                obstacles.append(str(error))
        facts: dict[str, Any] = {"name": backend.name, "layouts": list(backend.layouts), "formats": formats}
        facts |= {"cuda_graphs": backend.capturable(ranks), "deterministic": backend.deterministic_on(device)}
        return facts | {"usable": not obstacles, "obstacles": obstacles}

    transports = []
    for transport in TRANSPORTS.values():
        entry = row(transport, [flag for flag, format in DISPATCH_FORMATS.items() if format in transport.formats])
        missing = {}
        if entry["usable"]:
            for flag in entry["formats"]:
                if reason := transport.lacks(DISPATCH_FORMATS[flag]):
                    missing[flag] = reason
        carried = [flag for flag in entry["formats"] if flag not in missing]
        transports.append(entry | {"formats": carried, "missing_formats": missing})
    experts = [
        row(kind, [f"{weights}/{activations}" for weights, activations in kind.formats] if kind.formats else ["all"])
        for kind in EXPERTS.values()
    ]
    name = torch.cuda.get_device_name() if gpu and device == "cuda" else device
    return {"device": name, "ranks": ranks, "transports": transports, "experts": experts}
