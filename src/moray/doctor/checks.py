"""Judging a node's facts by what the ranks on it need."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from moray.comm.rdma import Fabric, fabric_obstacle, memlock_obstacle
from moray.doctor.versions import outside_the_set
from moray.errors import MorayError
from moray.messages.groups import BackendNames
from moray.messages.hardware import GroupHardware, NodeFacts, RankHardware
from moray.moe.entries import TransportBackend
from moray.moe.table import ALL_TRANSPORTS, EXPERTS, FIRST_CHOICE, LAST_RESORT, LIBRARIES

logger = logging.getLogger(__name__)
Level = Literal["ok", "warning", "failed"]
GIB = 2**30
LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
FALLBACK_FLAG = f"--all2all-backend {LAST_RESORT.name}"
INSTALL_THE_SET = "In the checkout: pip install -c constraints.txt '.[cuda,deepep]'."


class Finding(NamedTuple):
    check: str
    level: Level
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Needs:
    cuda: bool
    transport: str = "auto"
    cards: int = 1
    """GPUs of this node in one expert group."""
    alone: bool = False
    """The group has one rank."""
    spans_nodes: bool = False
    experts: str = "auto"

    @property
    def backend(self) -> TransportBackend | None:
        """None for `auto`, which manages with whatever a node has."""
        return ALL_TRANSPORTS.get(self.transport)

    @property
    def direct(self) -> TransportBackend | None:
        """The transport, unless it goes through NCCL or Gloo, which manage without peer access and RDMA."""
        backend = self.backend
        return backend if backend and backend.maps_peers and self.cuda and not self.alone else None


def check_nodes(hardware: GroupHardware, backends: BackendNames, only: str | None = None) -> None:
    """Before weights load: raise what would stop these back ends on any node, and log what would slow them."""
    if hardware.device != "cuda":  # Gloo asks nothing of a node
        return
    problems: dict[Level, dict[Finding, list[RankHardware]]] = defaultdict(lambda: defaultdict(list))
    alone, spans_nodes = len(hardware.ranks) == 1, len(hardware.nodes) > 1
    for node in hardware.nodes:
        if only in (None, node.node_id):
            needs = Needs(
                True, backends.transport, len(hardware.cards(node.node_id)), alone, spans_nodes, backends.experts
            )
            for finding in examine(node.facts, needs):
                problems[finding.level][finding].append(node)

    def sentences(level: Level) -> list[str]:
        return [
            f"{one.check}{hardware.where(nodes)}: {one.detail}. {one.fix}" for one, nodes in problems[level].items()
        ]

    if problems["failed"]:
        raise MorayError(" ".join(sentences("failed")))
    for warning in sentences("warning"):
        logger.warning("%s", warning)
    for finding in compare({node.address: node.facts for node in hardware.nodes}):
        if finding.level != "ok":
            logger.warning("%s. %s", finding.detail, finding.fix)


def check_newcomers_node(hardware: GroupHardware, backends: BackendNames, node_id: str) -> None:
    """A group whose own transport cannot serve with a new rank goes on with the last resort, which asks less."""
    own = ALL_TRANSPORTS[backends.transport]
    if own.maps_peers and own.obstacles(hardware):
        backends = backends._replace(transport=LAST_RESORT.name)
    check_nodes(hardware, backends, only=node_id)


def examine(facts: NodeFacts, needs: Needs) -> list[Finding]:
    checks = (_gpus, _driver, _compiler, _libraries, _supported_set, _peer_access, _rdma, _shared_memory, _memlock)
    return [finding for check in checks for finding in check(facts, needs)]


def examine_layout(hardware: GroupHardware, transport: str) -> list[Finding]:
    """Whether one expert group over these ranks can have the named transport; or for `auto`, its first choice."""
    if hardware.device != "cuda" or len(hardware.ranks) == 1:
        return []
    backend = FIRST_CHOICE if transport == "auto" else ALL_TRANSPORTS[transport]
    name = backend.title if transport == "auto" else transport
    ranks = " + ".join(map(str, hardware.ranks_per_node))
    if not (obstacles := backend.obstacles(hardware)):
        return [Finding("transport", "ok", f"{name} suits one group of {ranks} ranks")]
    detail = f"{name} cannot serve one group of {ranks} ranks: {'; '.join(obstacles)}"
    if transport == "auto":
        return [Finding("transport", "warning", detail, "Mend that, or `auto` takes a slower transport.")]
    return [Finding("transport", "failed", detail, "Use another --expert-parallel-size or --all2all-backend.")]


def compare(nodes: Mapping[str, NodeFacts]) -> list[Finding]:
    """Ranks exchange pickles and raw bytes, so their software must be alike."""
    seen: dict[str, dict[str, str]] = defaultdict(dict)
    for node, facts in nodes.items():
        hardware = {"driver": facts.driver or "none", "GPU": facts.gpus[0].name} if facts.gpus else {}
        for name, version in (facts.versions | hardware).items():
            seen[name][node] = version
    found = []
    for name, versions in seen.items():
        if len(set(versions.values())) > 1:
            detail = f"{name} differs: " + ", ".join(f"{version} on {node}" for node, version in versions.items())
            if name in ("driver", "GPU", "python"):  # Ray itself refuses another minor version of Python
                found.append(Finding("versions", "warning", detail, "Use like nodes: a group keeps one pace."))
            else:
                found.append(Finding("versions", "failed", detail, f"Install the same {name} on every node."))
    return found or [Finding("versions", "ok", f"alike on {len(nodes)} nodes")]


def _gpus(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    if not needs.cuda:
        yield Finding("GPUs", "ok", "not used: ranks run on the CPU")
    elif not facts.gpu_devices and not facts.gpus:
        fix = "Install NVIDIA's driver; give a container its GPUs (--gpus all, or nvidia.com/gpu); or use --device cpu."
        yield Finding("GPUs", "failed", "there is no /dev/nvidia0", fix)
    elif not facts.gpus:
        fix = "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi runs." if facts.torch_cuda else "Install torch for CUDA."
        yield Finding("GPUs", "failed", f"torch can use none of the {facts.gpu_devices} GPUs", fix)
    else:
        oldest = min(facts.gpus, key=lambda gpu: gpu.capability)
        detail = f"{len(facts.gpus)} x {oldest.name}, compute capability {oldest.capability / 10}"
        transport = needs.backend
        experts = EXPERTS[needs.experts.replace("auto", "moray")]
        if transport and oldest.capability not in transport.capabilities:
            fix = f"{transport.name} needs {transport.generations}: use {FALLBACK_FLAG}."
            yield Finding("GPUs", "failed", detail, fix)
        elif oldest.capability not in experts.capabilities:
            fix = f"The {experts.name} experts need {experts.generations}, so the far slower torch ones must run."
            yield Finding("GPUs", "warning", detail, fix)
        else:
            yield Finding("GPUs", "ok", detail)


def _driver(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    if needs.cuda and facts.driver and facts.torch_cuda:
        detail = f"{facts.driver}, and torch is built for CUDA {facts.torch_cuda}"
        least = LEAST_DRIVER.get(facts.torch_cuda.partition(".")[0], 0)
        # Where torch sees the GPUs through an older driver, NVIDIA's compatibility package is at work.
        if int(facts.driver.partition(".")[0]) < least and not facts.gpus:
            yield Finding("driver", "failed", detail, f"Install driver {least} or later.")
        else:
            yield Finding("driver", "ok", detail)


def _compiler(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    fixes = {
        "nvcc": "Install the CUDA toolkit, or set CUDA_HOME.",
        "g++": "Install it (Debian: build-essential).",
        "Python.h": "Install Python's headers (Debian: python3-dev).",
    }
    if needs.cuda:
        missing = [tool for tool, path in facts.tools.items() if not path]
        for tool in missing:
            yield Finding(
                "compiler", "failed", f"kernels are compiled on first use, and {tool} is missing", fixes[tool]
            )
        if not missing:
            yield Finding("compiler", "ok", f"{facts.tools['nvcc']}, {facts.tools['g++']}")


def _libraries(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    transport = needs.backend
    used = [EXPERTS["moray"], EXPERTS.get(needs.experts), needs.direct] if needs.cuda else []
    wanted = {backend.library for backend in used if backend and backend.library}
    if transport and not needs.cuda and "cpu" not in transport.devices:
        yield Finding("libraries", "failed", f"{transport.name} needs GPUs", f"Use {FALLBACK_FLAG}.")
    elif missing := [library for library in wanted if library.module not in facts.modules]:
        for library in sorted(missing, key=lambda library: library.module):
            fix = "Build it from source."
            if library.extra:
                fix = f"In the checkout: pip install -c constraints.txt '.[{library.extra}]'."
            yield Finding("libraries", "failed", f"{library.module} is not installed", fix)
    else:
        yield Finding("libraries", "ok", ", ".join(f"{name} {version}" for name, version in facts.versions.items()))


def _supported_set(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    outside = outside_the_set(facts.versions, cuda=needs.cuda)
    found = [f"{name} is {facts.versions[name]}, not {supported}" for name, supported in outside.items()]
    for library in LIBRARIES:
        from_elsewhere = library.module in facts.modules and library.distribution not in facts.versions
        if needs.cuda and library.has_other_builds and from_elsewhere:
            found.append(f"{library.module} is not the build in {library.distribution}")
    if found:
        fix = INSTALL_THE_SET if needs.cuda else "In the checkout: pip install -c constraints.txt ."
        yield Finding("supported set", "warning", "; ".join(found), fix)
    else:
        yield Finding("supported set", "ok", "nothing is outside it")


def _peer_access(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    if needs.spans_nodes and needs.direct and not needs.direct.crosses_nodes:
        fix = "Lower --expert-parallel-size to one node's GPUs, or use another --all2all-backend."
        yield Finding("peer access", "failed", f"the {needs.transport} transport cannot reach another node", fix)
    elif needs.cuda and needs.cards > 1 and facts.gpus:
        reaching = sum(len(gpu.peers) >= needs.cards - 1 for gpu in facts.gpus)
        if reaching >= needs.cards:
            yield Finding("peer access", "ok", f"{reaching} GPUs address one another")
            return
        detail = f"the {needs.cards} GPUs cannot all address one another"
        fix = "Use GPUs that share NVLink or a PCIe switch (nvidia-smi topo -p2p r), all in one container"
        if needs.direct:
            yield Finding("peer access", "failed", detail, f"{fix}; or use {FALLBACK_FLAG}.")
        else:
            yield Finding("peer access", "warning", f"{detail}, so NCCL copies through the host", f"{fix}.")


def _rdma(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    if not (needs.cuda and needs.spans_nodes):
        yield Finding("RDMA", "ok", f"not needed; {len(facts.nics)} devices")
    elif needs.direct and (obstacle := needs.direct.network_obstacle(facts)):
        fix = f"{obstacle.fix} Or use {FALLBACK_FLAG}, which also runs over TCP."
        yield Finding("RDMA", "failed", obstacle.detail, fix)
    elif obstacle := fabric_obstacle(facts, Fabric.RDMA):
        yield Finding("RDMA", "warning", f"{obstacle.detail}, so NCCL will use TCP between nodes", obstacle.fix)
    elif needs.transport == "auto" and (obstacle := FIRST_CHOICE.network_obstacle(facts)):
        yield Finding("RDMA", "warning", f"{obstacle.detail}, so {FIRST_CHOICE.title} cannot cross nodes", obstacle.fix)
    else:
        yield Finding("RDMA", "ok", ", ".join(nic.name for nic in facts.nics if nic.active and nic.access == "open"))


def _shared_memory(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    detail = f"/dev/shm holds {facts.shm >> 20:,} MiB"
    fix = "Give it 1 GiB or more: docker run --shm-size 8g, or the chart's worker.shm."
    # NCCL keeps buffers there for each pair of ranks on a node, and dies of a bus error when it is full.
    if needs.cuda and needs.cards > 1 and facts.shm < GIB // 4:
        yield Finding("shared memory", "failed", detail, fix)
    elif facts.shm < GIB * 0.9:
        yield Finding("shared memory", "warning", detail, fix)
    else:
        yield Finding("shared memory", "ok", detail)


def _memlock(facts: NodeFacts, needs: Needs) -> Iterator[Finding]:
    uses_rdma = needs.cuda and needs.spans_nodes and (needs.direct or any(n.access == "open" for n in facts.nics))
    if uses_rdma and (obstacle := memlock_obstacle(facts)):
        yield Finding("memlock", "failed" if needs.direct else "warning", *obstacle)
    else:
        detail = "unlimited" if facts.memlock is None else f"at most {facts.memlock >> 10:,} KiB may be locked"
        yield Finding("memlock", "ok", detail)
