"""`moray doctor` on a Ray cluster: an examiner on every node, then an all2all between them."""

import os
from dataclasses import dataclass, replace
from typing import Any

import ray

from moray.actors.cluster import network_settings
from moray.actors.interface import use_ray_interface
from moray.actors.reaper import PRIVATE_FOLDER
from moray.comm.group import host_store
from moray.doctor.checks import Finding, Needs, compare, examine, examine_layout
from moray.doctor.exchange import exchange
from moray.doctor.facts import gather
from moray.messages.hardware import GroupHardware, NodeFacts, RankHardware

NETWORK_FIX = (
    "Open all ports between the nodes. If they have several networks, name one in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO says more."
)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    gpus: int
    takes_ranks: bool


class Examiner:
    def facts(self) -> NodeFacts:
        return gather()

    def host_store(self) -> str:
        if private := os.environ.get(PRIVATE_FOLDER):
            return f"{private}/doctor"
        self._store, location = host_store(ray.util.get_node_ip_address())
        return location

    def exchange(self, store: str, rank: int, size: int, device: str, timeout: float) -> float:
        use_ray_interface()
        return exchange(store, rank, size, device, timeout)


def nodes() -> list[Node]:
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    addresses = [node["NodeManagerAddress"] for node in alive]
    return [
        Node(
            node["NodeID"],
            address if addresses.count(address) == 1 else f"{address} ({node['NodeID'][:8]})",
            int(node["Resources"].get("GPU", 0)),
            "CPU" in node["Resources"],
        )
        for node, address in zip(alive, addresses, strict=True)
    ]


def examine_cluster(needs: Needs, timeout: float) -> dict[str, list[Finding]]:
    """By node, and under `cluster`. One expert group is taken to span every node that can hold ranks."""
    everyone = nodes()
    hosts = _hosts(everyone, needs.cuda)
    examiners = {node: _examiner(node) for node in everyone}
    answers = {node: examiner.facts.remote() for node, examiner in examiners.items()}
    ray.wait(list(answers.values()), num_returns=len(answers), timeout=timeout)
    report, facts = {}, {}
    for node, answer in answers.items():
        try:
            facts[node.name] = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            fix = "Install Moray in the environment that runs Ray there, and see that node's Ray logs."
            report[node.name] = [Finding("Moray", "failed", _reason(error), fix)]
            continue
        # A head without GPUs is fine as long as another node has some.
        here = replace(needs, cards=node.gpus, spans_nodes=len(hosts) > 1)
        report[node.name] = examine(facts[node.name], here if node in hosts or not hosts else Needs(cuda=False))
    answered = [node for node in hosts if node.name in facts]
    ranks = [RankHardware(node.id, node.name, card, facts[node.name]) for node in answered for card in range(node.gpus)]
    layout = examine_layout(GroupHardware(tuple(ranks)), needs.transport) if needs.cuda and ranks else []
    return report | {"cluster": compare(facts) + layout}


def try_all2all(cuda: bool, timeout: float) -> Finding:
    """Between all GPUs, or else between one process on each node. It reserves nothing, so it runs beside a server."""
    hosts = _hosts(nodes(), cuda)
    seats = [(node, f"cuda:{card}") for node in hosts for card in range(node.gpus)] if cuda else []
    if len(seats) < 2:
        cuda, seats = False, [(node, "cpu") for node in hosts] * (2 if len(hosts) == 1 else 1)
    if not seats:
        return Finding("all2all", "failed", "no node can hold a rank", "Add workers, or wait for them to join.")
    examiners = [_examiner(node) for node, _ in seats]
    try:
        store = ray.get(examiners[0].host_store.remote(), timeout=timeout)
        runs = [
            examiner.exchange.remote(store, rank, len(seats), seats[rank][1], timeout)
            for rank, examiner in enumerate(examiners)
        ]
        seconds = max(ray.get(runs, timeout=2 * timeout))
    except ray.exceptions.RayError as error:
        return Finding("all2all", "failed", _reason(error), NETWORK_FIX)
    finally:
        for examiner in examiners:
            ray.kill(examiner)
    between = f"{len(seats)} ranks on {len(hosts)} node{'s' * (len(hosts) > 1)} over {'NCCL' if cuda else 'Gloo'}"
    return Finding("all2all", "ok", f"{between}: 1 MiB to each peer in {seconds * 1e3:.1f} ms, every byte right")


def _hosts(everyone: list[Node], cuda: bool) -> list[Node]:
    return [node for node in everyone if node.takes_ranks and (node.gpus or not cuda)]


def _examiner(node: Node) -> Any:
    env = network_settings() | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node.id}, "runtime_env": {"env_vars": env}}
    return ray.remote(Examiner).options(**options).remote()


def _reason(error: Exception) -> str:
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return "no answer in time (see --timeout)"
    return str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
