"""`moray serve --dry-run`."""

import argparse
import json
import math
from typing import Any

from moray.config.engine import EngineConfig
from moray.errors import MorayError

GIB = 1 << 30
USUAL_CARD_GIB = 79.6  # what an 80 GB card reports
PARTS = {
    "dense": "Dense weights",
    "experts": "Experts",
    "redundant": "Redundant experts",
    "transport": "Transport buffers",
    "working": "Scratch and runtime",
    "kv_cache": "KV cache",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="read only the config, and print what would be set up")
    parser.add_argument(
        "--card-gib", type=float, help=f"for --dry-run, each GPU's memory. Default: this machine's, or {USUAL_CARD_GIB}"
    )
    parser.add_argument("--json", action="store_true", help="print the dry run as JSON")


def run(config: EngineConfig, arguments: argparse.Namespace) -> None:
    import psutil
    import torch

    from moray.engine.estimate import estimate, smallest_group

    card, gpus = arguments.card_gib, torch.cuda.device_count()
    if card is not None and not 0 < card < math.inf:
        raise MorayError(f"--card-gib must be above 0, not {card}")
    config = config.settle(gpus or int(card is not None))
    if config.device == "cpu":
        memory = psutil.virtual_memory().available // config.ranks
    elif card is None and gpus:
        memory = torch.cuda.get_device_properties(0).total_memory
    else:
        memory = int((card or USUAL_CARD_GIB) * GIB)
    found = estimate(config, memory)
    # On one machine's CPUs, more ranks only share the same memory.
    enough = None if found.fits or config.device == "cpu" else smallest_group(found, memory)
    blueprint, backends = found.blueprint, found.blueprint.backends
    report: dict[str, Any] = {
        "device": config.device,
        "memory_bytes": memory,
        "data_parallel_size": config.data_parallel_size,
        "tensor_parallel_size": config.tensor_parallel_size,
        "expert_parallel_size": config.group_size,
        "experts": blueprint.spec.routing.experts,
        "slots": found.slots,
        "transport": backends.transport.name,
        "dispatch_format": str(backends.format),
        "moe_backend": backends.experts.name,
        "weight_format": str(blueprint.experts.weights),
        "activation_format": str(blueprint.experts.activations),
        "bytes": {part: max(getattr(found, part), 0) for part in PARTS},
        "kv_cache_tokens": found.kv_tokens,
        "fits": found.fits,
        "ranks_that_fit": enough,
    }
    print(json.dumps(report) if arguments.json else _table(report))
    if not found.fits:
        remedy = f"an expert group of {enough} ranks would" if enough else "nor would more ranks with these settings"
        hint = "" if enough else ": try --tensor-parallel-size, --quantization or a lower --max-model-len"
        raise MorayError(f"the model does not fit; {remedy}{hint}")


def _table(report: dict[str, Any]) -> str:
    head = (
        "Layout     DP {data_parallel_size} x TP {tensor_parallel_size} on {device}, in expert groups of "
        "{expert_parallel_size}; {slots} slots a rank for {experts} experts\n"
        "Transport  {transport}, carrying {dispatch_format}\n"
        "Experts    {moe_backend}, {weight_format} weights x {activation_format} activations\n"
    ).format(**report)
    rows = [f"  {label:<20}{report['bytes'][part] / GIB:8.2f}" for part, label in PARTS.items()]
    rows[-1] += f"  ({report['kv_cache_tokens']:,} tokens)"
    return "\n".join([f"{head}Estimated GiB on each rank, of {report['memory_bytes'] / GIB:.1f}:", *rows])
