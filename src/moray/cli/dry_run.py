"""`moray serve --dry-run`."""

import argparse
import json
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from moray.config.serve import ServeConfig
from moray.errors import MorayError
from moray.messages.hardware import NodeFacts

if TYPE_CHECKING:
    from moray.engine.setup.estimate import Estimate

GIB = 1 << 30
USUAL_CARD_GIB = 79.6  # what an 80 GB card reports
USUAL_GPUS, USUAL_CAPABILITY = 8, 9.0
MAX_GPUS = 128  # on one node
PARTS = {
    "dense": "Dense weights",
    "experts": "Experts",
    "redundant": "Redundant experts",
    "transport": "Transport buffers",
    "working": "Scratch and runtime",
    "graphs": "CUDA graphs",
    "kv_cache": "KV cache",
}


class Target(NamedTuple):
    """What the plan is for."""

    config: ServeConfig
    """Settled."""
    node: NodeFacts
    memory: int
    """Of a card, or of one rank on CPUs."""
    description: str


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "dry run", "The plan is for nodes like this machine, unless --card-gib or a flag after it describes others."
    )
    group.add_argument("--dry-run", action="store_true", help="check the files, and print what would be set up")
    group.add_argument("--json", action="store_true", help="print the dry run as JSON")
    group.add_argument("--card-gib", type=float, help=f"each GPU's memory. Default: {USUAL_CARD_GIB}")
    group.add_argument("--gpus-per-node", type=int, help=f"the GPUs of each node. Default: {USUAL_GPUS}")
    group.add_argument(
        "--compute-capability", type=float, help=f"9.0 is Hopper, and 10.0 Blackwell. Default: {USUAL_CAPABILITY}"
    )
    group.add_argument("--no-rdma", action="store_true", default=None, help="the nodes have no RDMA between them")


def cluster_flags(arguments: argparse.Namespace) -> list[str]:
    """Those given that describe a GPU cluster."""
    names = "card_gib", "gpus_per_node", "compute_capability", "no_rdma"
    return [f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name) is not None]


def run(config: ServeConfig, arguments: argparse.Namespace) -> None:
    from moray.cli.file_checks import check_files
    from moray.engine.setup.estimate import estimate, smallest_group

    target = _described(config, arguments) if cluster_flags(arguments) else _this_machine(config, arguments)
    config = target.config
    found = estimate(config, target.memory, target.node)
    unchecked = check_files(config, found.resolved)
    # On one machine's CPUs, more ranks only share the same memory.
    enough = None if found.fits or config.device == "cpu" else smallest_group(found, target.memory)
    report = _report(target, found) | {"ranks_that_fit": enough, "not_checked": unchecked}
    print(json.dumps(report) if arguments.json else _table(report))
    if not found.fits:
        remedy = f"an expert group of {enough} ranks would" if enough else "nor would more ranks with these settings"
        hint = "" if enough else ": try --tensor-parallel-size, --quantization or a lower --max-model-len"
        raise MorayError(f"the model does not fit; {remedy}{hint}")


def _this_machine(config: ServeConfig, arguments: argparse.Namespace) -> Target:
    """With --device cuda and no GPU here, the usual cluster stands for it."""
    import psutil
    import torch

    from moray.doctor.facts import gather

    node = gather()
    if config.device == "cuda" and not node.gpus:
        return _described(config, arguments)
    config = config.settle(len(node.gpus))
    if config.device == "cpu":
        return Target(config, node, psutil.virtual_memory().available // config.ranks, "this machine's CPUs")
    memory = torch.cuda.get_device_properties(0).total_memory
    return Target(config, node, memory, f"like this machine, with {len(node.gpus)} x {node.gpus[0].name}")


def _described(config: ServeConfig, arguments: argparse.Namespace) -> Target:
    from moray.doctor.facts import typical_node

    if config.device == "cpu":
        raise MorayError(f"{cluster_flags(arguments)[0]} describes a GPU cluster, and --device is cpu")
    card = USUAL_CARD_GIB if arguments.card_gib is None else arguments.card_gib
    gpus = USUAL_GPUS if arguments.gpus_per_node is None else arguments.gpus_per_node
    capability = USUAL_CAPABILITY if arguments.compute_capability is None else arguments.compute_capability
    if not 0 < card < math.inf:
        raise MorayError(f"--card-gib must be above 0, not {card}")
    if not 0 < gpus <= MAX_GPUS:
        raise MorayError(f"--gpus-per-node must be from 1 to {MAX_GPUS}, not {gpus}")
    if not 1 <= capability < 20 or round(capability, 1) != capability:
        raise MorayError(f"--compute-capability is written as major.minor, such as 9.0 or 10.3, not {capability:g}")
    node = typical_node(gpus, round(10 * capability), rdma=not arguments.no_rdma)
    config = config.settle(gpus)
    network = "without" if arguments.no_rdma else "with"
    return Target(config, node, int(card * GIB), f"{gpus} x GPU of compute capability {capability}, {network} RDMA")


def _report(target: Target, found: "Estimate") -> dict[str, Any]:
    config, resolved, backends = target.config, found.resolved, found.resolved.backends
    graphs = [shape.rows for shape in found.planner.all_shapes()]
    return {
        "device": config.device,
        "nodes": target.description,
        "memory_bytes": target.memory,
        "data_parallel_size": config.data_parallel_size,
        "tensor_parallel_size": config.tensor_parallel_size,
        "expert_parallel_size": config.group_size,
        "ranks_per_node": found.hardware.ranks_per_node,
        "experts": resolved.spec.routing.experts,
        "slots": found.slots,
        "transport": backends.transport.name,
        "dispatch_format": str(backends.format),
        "moe_backend": backends.experts.name,
        "expert_kernels": backends.expert_kernels(found.slots),
        "weight_format": str(resolved.experts.weights),
        "activation_format": str(resolved.experts.activations),
        "attention": found.backends.attention,
        "graphs": len(graphs),
        "largest_graph_tokens": max(graphs, default=0),
        "passed_over": dict(found.backends.passed_over),
        "bytes": {part: max(getattr(found, part), 0) for part in PARTS},
        "kv_cache_tokens": found.kv_tokens,
        "state_slots": found.state_slots,
        "fits": found.fits,
    }


def _table(report: dict[str, Any]) -> str:
    spread = " + ".join(map(str, report["ranks_per_node"]))
    graphs = "{graphs}, for steps of up to {largest_graph_tokens} tokens a rank" if report["graphs"] else "none"
    head = (
        "Layout       DP {data_parallel_size} x TP {tensor_parallel_size} on {device}, in expert groups of "
        "{expert_parallel_size}; {slots} slots a rank for {experts} experts\n"
        "Nodes        {nodes}; a group's ranks on each: {spread}\n"
        "Transport    {transport}, carrying {dispatch_format}\n"
        "Experts      {moe_backend}, on {expert_kernels} kernels, {weight_format} weights x {activation_format} "
        "activations\n"
        "Attention    {attention}\n"
        f"CUDA graphs  {graphs}"
    ).format(spread=spread, **report)
    notes = [f"Passed over  {name}: {reason}" for name, reason in report["passed_over"].items()]
    notes += [f"Not checked  {name}: {reason}" for name, reason in report["not_checked"].items()]
    rows = [f"  {label:<20}{report['bytes'][part] / GIB:8.2f}" for part, label in PARTS.items()]
    states = f", and {report['state_slots']:,} recurrent states" if report["state_slots"] else ""
    rows[-1] += f"  ({report['kv_cache_tokens']:,} tokens{states})"
    return "\n".join([head, *notes, f"Estimated GiB on each rank, of {report['memory_bytes'] / GIB:.1f}:", *rows])
