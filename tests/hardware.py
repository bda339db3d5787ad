"""Made-up hardware for the choice of back ends, and skipping what this machine's GPU cannot run."""

from dataclasses import replace

import pytest

from moray.doctor.facts import local_hardware, typical_node
from moray.messages.hardware import GroupHardware, RankHardware


def need(*backends, ranks=2):
    if obstacles := [why for backend in backends for why in backend.obstacles(local_hardware("cuda", ranks))]:
        pytest.skip("; ".join(obstacles))


def node(gpus=8, capability=90, *, rdma=True, peer_access=True, without=(), built=(), **changes):
    """It has the tools and the extras' libraries but for those in `without`, and those that were `built` by hand."""
    facts = typical_node(gpus, capability, rdma=rdma)
    changes.setdefault("modules", (facts.modules | set(built)) - set(without))
    changes.setdefault("tools", {tool: None if tool in without else path for tool, path in facts.tools.items()})
    if not peer_access:
        changes["gpus"] = tuple(gpu._replace(peers=frozenset()) for gpu in facts.gpus)
    return replace(facts, **changes)


def group_on(*nodes, failed=None):
    """A rank on every GPU of these nodes."""
    ranks = [
        RankHardware(str(number), f"10.0.0.{number}", card, facts)
        for number, facts in enumerate(nodes, 1)
        for card in range(len(facts.gpus))
    ]
    return GroupHardware(tuple(ranks), failed or {})
