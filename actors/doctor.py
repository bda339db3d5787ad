"""`moray doctor` on a Ray cluster: an examiner on every node, which reads it and runs checks in fresh processes."""

import os
import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any

import ray

from moray.actors.cluster.connection import network_settings
from moray.actors.cluster.network import use_ray_interface
from moray.actors.cluster.reaper import PRIVATE_FOLDER
from moray.comm.group import host_store
from moray.doctor.checks import Finding, Needs, compare, examine, examine_layout
from moray.doctor.exchange import exchange, judge_exchange
from moray.doctor.facts import gather
from moray.doctor.processes import CONTEXT, Job, JobProcess, Launch, RankState
from moray.doctor.report import DoctorReport
from moray.doctor.transports import Outcome, examine_transport, shares_cards
from moray.engine.runner.graphs import GraphPool
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware, NodeFacts, RankHardware
from moray.moe.entries import TransportBackend

POLL_SECONDS = 0.1
SETTLE_SECONDS = 1.0  # after a first error, for the crash that caused it to show
STACK_SECONDS = 0.3
CALL_SECONDS = 60.0  # the least that an examiner gets to answer: it has torch to import, or processes to end


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    gpus: int
    takes_ranks: bool


class Examiner:
    """It does no collective itself, so it still answers when its ranks hang."""

    def __init__(self) -> None:
        use_ray_interface()
        CONTEXT.set_forkserver_preload([__name__, "triton"])  # ranks fork from a process that has imported these
        self._ranks: dict[int, JobProcess] = {}

    def survey(self) -> tuple[NodeFacts, dict[str, str]]:
        return gather(), network_settings()

    def host_store(self) -> str:
        if private := os.environ.get(PRIVATE_FOLDER):
            return f"{private}/doctor-{uuid.uuid4().hex}"
        self._store, location = host_store(ray.util.get_node_ip_address())
        return location

    def start(self, launch: Launch, cards: dict[int, int | None]) -> None:
        """`cards` is by rank."""
        for rank, card in cards.items():
            self._ranks[rank] = JobProcess(launch, rank, card, Path(get_temp_dir()))

    def states(self) -> dict[int, RankState]:
        return {rank: process.state() for rank, process in self._ranks.items()}

    def stop(self) -> dict[int, str]:
        """Kill this node's ranks, and say what each printed."""
        ranks, self._ranks = self._ranks, {}
        if unfinished := [process for process in ranks.values() if not process.state().done]:
            for process in unfinished:
                process.print_stack()
            time.sleep(STACK_SECONDS)
        for process in ranks.values():
            process.kill()
        return {rank: process.last_output() for rank, process in ranks.items()}

    def close(self) -> None:
        self.stop()
        shutil.rmtree(get_temp_dir(), ignore_errors=True)


class Examiners:
    """One on each node. They reserve nothing, so they also run beside a server."""

    def __init__(self, timeout: float) -> None:
        self.nodes, self.timeout = _nodes(), timeout
        self.facts: dict[Node, NodeFacts] = {}
        """Of the nodes that have answered `survey`."""
        self._handles = {node.id: _examiner(node) for node in self.nodes}

    def survey(self, report: DoctorReport) -> None:
        answers = self._gather({node: handle.survey.remote() for node, handle in self._handles.items()})
        for node in self.nodes:
            if isinstance(answer := answers[node.id], MorayError):
                fix = "Install Moray in the environment that runs Ray there, and see that node's Ray logs."
                report.findings.setdefault(node.name, []).append(Finding("Moray", "failed", str(answer), fix))
            else:
                self.facts[node], report.settings[node.name] = answer
        report.facts = {node.name: facts for node, facts in self.facts.items()}

    def examine(self, needs: Needs, hardware: GroupHardware) -> dict[str, list[Finding]]:
        """By node, and under `cluster`, for expert groups like this one."""
        hosts, findings = self._hosts(needs.cuda), {}
        for node, facts in self.facts.items():
            here = replace(needs, cards=node.gpus, spans_nodes=len(hardware.nodes) > 1)
            # A head without GPUs is fine as long as another node has some.
            findings[node.name] = examine(facts, here if node in hosts or not hosts else Needs(cuda=False))
        findings["cluster"] = compare({node.name: facts for node, facts in self.facts.items()})
        if hardware.ranks:
            findings["cluster"] += examine_layout(hardware, needs.transport)
        return findings

    def group(self, cuda: bool, ranks_per_gpu: int = 1, size: int | None = None) -> GroupHardware:
        """Over all GPUs, or with a rank on each node's CPUs and two on a lone node's. In the server's order.

        With `size`, only so many of those ranks, on the largest nodes.
        """
        hosts = sorted(
            (node for node in self._hosts(cuda) if node in self.facts), key=lambda node: (-node.gpus, node.id)
        )
        ranks = []
        for node in hosts:
            on_gpus = [card for card in range(node.gpus) for _ in range(ranks_per_gpu)]
            cards = on_gpus if cuda else [None] * (2 if len(hosts) == 1 else 1)
            ranks += [RankHardware(node.id, node.name, card, self.facts[node]) for card in cards]
        if size and size > len(ranks):
            raise MorayError(f"--expert-parallel-size is {size}, and there is room for {len(ranks)} ranks")
        return GroupHardware(tuple(sorted(ranks[:size], key=lambda rank: rank.node_id)))

    def try_all2all(self, hardware: GroupHardware) -> Finding:
        """With fewer than two ranks on GPUs, between the nodes' CPUs."""
        if len(hardware.ranks) < 2:
            hardware = self.group(cuda=False)
        if not hardware.ranks:
            return Finding("all2all", "failed", "no node can hold a rank", "Add workers, or wait for them to join.")
        return judge_exchange(self._run(hardware, exchange), hardware, self.timeout)

    def try_transport(self, backend: TransportBackend, hardware: GroupHardware) -> Outcome:
        return examine_transport(backend, hardware, partial(self._run, hardware), GraphPool, self.timeout)

    def close(self) -> None:
        self._gather({node.id: self._handles[node.id].close.remote() for node in self.facts})
        for handle in self._handles.values():
            ray.kill(handle)

    def _hosts(self, cuda: bool) -> list[Node]:
        return [node for node in self.nodes if node.takes_ranks and (node.gpus or not cuda)]

    def _run(self, hardware: GroupHardware, job: Job) -> list[RankState]:
        """A job in fresh processes, until all are done, one fails, or the deadline passes. None of them outlives it."""
        cards: dict[str, dict[int, int | None]] = {node.node_id: {} for node in hardware.nodes}
        for rank, place in enumerate(hardware.ranks):
            cards[place.node_id][rank] = place.card
        handles = {node: self._handles[node] for node in cards}
        states = {rank: RankState() for rank in range(len(hardware.ranks))}

        def answered(calls: Mapping[str, Any]) -> list[Any]:
            """The ranks of a node that gives no answer have failed."""
            answers = self._gather(calls)
            for node, answer in answers.items():
                if isinstance(answer, MorayError):
                    for rank in cards[node]:
                        states[rank].error = f"its node's examiner failed: {answer}"
            return [answer for answer in answers.values() if not isinstance(answer, MorayError)]

        def poll(pause: float) -> None:
            time.sleep(pause)
            for answer in answered({node: handle.states.remote() for node, handle in handles.items()}):
                states.update(answer)

        def failed() -> bool:
            return any(state.error for state in states.values())

        first = hardware.ranks[0].node_id
        for store in answered({first: handles[first].host_store.remote()}):
            launch = Launch(job, store, len(states), shares_cards(hardware), self.timeout)
            answered({node: handle.start.remote(launch, cards[node]) for node, handle in handles.items()})
        deadline = time.monotonic() + self.timeout
        while not (failed() or all(state.done for state in states.values()) or time.monotonic() > deadline):
            poll(POLL_SECONDS)
            if failed() and time.monotonic() < deadline:
                poll(SETTLE_SECONDS)
        for outputs in answered({node: handle.stop.remote() for node, handle in handles.items()}):
            for rank, output in outputs.items():
                states[rank].output = output
        return list(states.values())

    def _gather(self, calls: Mapping[str, Any]) -> dict[str, Any]:
        """By node: its answer, or a MorayError."""
        if calls:
            ray.wait(list(calls.values()), num_returns=len(calls), timeout=max(self.timeout, CALL_SECONDS))
        answers = {}
        for node, call in calls.items():
            try:
                answers[node] = ray.get(call, timeout=0)
            except ray.exceptions.RayError as error:
                answers[node] = MorayError(_reason(error))
        return answers


def _nodes() -> list[Node]:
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


def _examiner(node: Node) -> Any:
    env = network_settings() | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node.id}, "runtime_env": {"env_vars": env}}
    return ray.remote(Examiner).options(**options).remote()


def _reason(error: Exception) -> str:
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return "no answer in time (see --timeout)"
    return (str(getattr(error, "cause", None) or error).strip() or repr(error)).splitlines()[-1]
