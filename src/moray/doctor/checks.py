"""Judging a node's facts by what the ranks on it need."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from moray.config.engine import EngineConfig
from moray.doctor.facts import Facts, gather
from moray.errors import MorayError
from moray.moe.backends import EXPERTS, TRANSPORTS

logger = logging.getLogger(__name__)
Level = Literal["ok", "warning", "failed"]
GIB = 2**30
LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
ON_COLLECTIVES = ("auto", "local", "naive", "alltoall")
"""The transports that go through NCCL or Gloo, which manage without peer access and RDMA. The others do not."""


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
    def direct(self) -> bool:
        return self.cuda and not self.alone and self.transport not in ON_COLLECTIVES


def check_node(config: EngineConfig, transport: str, node_ranks: int, *, spans_nodes: bool) -> None:
    """Before a rank loads weights: raise what would stop its back ends here, and log what would slow them.

    `node_ranks` counts the ranks of its group that are on this node.
    """
    cards = -(-node_ranks // config.ranks_per_gpu)
    needs = Needs(config.device == "cuda", transport, cards, config.group_size == 1, spans_nodes, config.moe_backend)
    if not needs.cuda:  # Gloo asks nothing of a node
        return
    problems: dict[str, list[str]] = defaultdict(list)
    for finding in examine(gather(), needs):
        problems[finding.level].append(f"{finding.check}: {finding.detail}. {finding.fix}")
    if problems["failed"]:
        raise MorayError(" ".join(problems["failed"]))
    for warning in problems["warning"]:
        logger.warning("%s", warning)


def examine(facts: Facts, needs: Needs) -> list[Finding]:
    if needs.cuda and needs.transport == "auto" and "deep_ep" in facts.versions:  # as the server would choose
        needs = replace(needs, transport="deepep_low_latency")
    checks = (_gpus, _driver, _compiler, _libraries, _peer_access, _rdma, _shared_memory, _memlock)
    return [finding for check in checks for finding in check(facts, needs)]


def compare(nodes: Mapping[str, Facts]) -> list[Finding]:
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


def _gpus(facts: Facts, needs: Needs) -> Iterator[Finding]:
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
        transport = TRANSPORTS.get(needs.transport)
        experts = EXPERTS[needs.experts.replace("auto", "moray")]
        if transport and oldest.capability not in transport.capabilities:
            fix = f"{transport.name} needs {transport.generations}: use --all2all-backend alltoall."
            yield Finding("GPUs", "failed", detail, fix)
        elif oldest.capability not in experts.capabilities:
            fix = f"The {experts.name} experts need {experts.generations}: use --moe-backend torch."
            yield Finding("GPUs", "warning", detail, fix)
        else:
            yield Finding("GPUs", "ok", detail)


def _driver(facts: Facts, needs: Needs) -> Iterator[Finding]:
    if needs.cuda and facts.driver and facts.torch_cuda:
        detail = f"{facts.driver}, and torch is built for CUDA {facts.torch_cuda}"
        least = LEAST_DRIVER.get(facts.torch_cuda.partition(".")[0], 0)
        # Where torch sees the GPUs through an older driver, NVIDIA's compatibility package is at work.
        if int(facts.driver.partition(".")[0]) < least and not facts.gpus:
            yield Finding("driver", "failed", detail, f"Install driver {least} or later.")
        else:
            yield Finding("driver", "ok", detail)


def _compiler(facts: Facts, needs: Needs) -> Iterator[Finding]:
    fixes = {
        "nvcc": "Install the CUDA toolkit, or set CUDA_HOME.",
        "g++": "Install it (Debian: build-essential).",
        "Python.h": "Install Python's headers (Debian: python3-dev).",
    }
    if needs.cuda:
        for tool in (missing := [tool for tool, path in facts.tools.items() if not path]):
            yield Finding(
                "compiler", "failed", f"kernels are compiled on first use, and {tool} is missing", fixes[tool]
            )
        if not missing:
            yield Finding("compiler", "ok", f"{facts.tools['nvcc']}, {facts.tools['g++']}")


def _libraries(facts: Facts, needs: Needs) -> Iterator[Finding]:
    wanted = [("triton", "cuda")] if needs.cuda else []
    if needs.cuda and needs.experts.startswith("flashinfer"):
        wanted.append(("flashinfer", "cuda"))
    transport = TRANSPORTS.get(needs.transport)
    if transport and needs.direct and transport.package:
        wanted.append(transport.package)
    if transport and not needs.cuda and "cpu" not in transport.devices:
        yield Finding("libraries", "failed", f"{transport.name} needs GPUs", "Use --all2all-backend alltoall.")
    elif missing := [(module, extra) for module, extra in wanted if module.partition(".")[0] not in facts.versions]:
        for module, extra in missing:
            fix = f"In the checkout: pip install '.[{extra}]'." if extra else "No wheel exists: build it from source."
            yield Finding("libraries", "failed", f"{module} is not installed", fix)
    else:
        yield Finding("libraries", "ok", ", ".join(f"{name} {version}" for name, version in facts.versions.items()))


def _peer_access(facts: Facts, needs: Needs) -> Iterator[Finding]:
    if needs.cuda and needs.spans_nodes and needs.transport == "nvshmem":
        fix = "Lower --expert-parallel-size to one node's GPUs, or use another --all2all-backend."
        yield Finding("peer access", "failed", "the nvshmem transport cannot reach another node's memory", fix)
    elif needs.cuda and needs.cards > 1 and facts.gpus:
        reaching = sum(gpu.peers >= needs.cards - 1 for gpu in facts.gpus)
        if reaching >= needs.cards:
            yield Finding("peer access", "ok", f"{reaching} GPUs address one another")
            return
        detail = f"the {needs.cards} GPUs cannot all address one another"
        fix = "Use GPUs that share NVLink or a PCIe switch (nvidia-smi topo -p2p r), all in one container"
        if needs.direct:
            yield Finding("peer access", "failed", detail, f"{fix}; or use --all2all-backend alltoall.")
        else:
            yield Finding("peer access", "warning", f"{detail}, so NCCL copies through the host", f"{fix}.")


def _rdma(facts: Facts, needs: Needs) -> Iterator[Finding]:
    if not (needs.cuda and needs.spans_nodes):
        yield Finding("RDMA", "ok", f"not needed; {len(facts.nics)} devices")
        return
    detail, fix = _rdma_obstacle(facts, needs) or (None, "")
    if detail and needs.direct:
        yield Finding("RDMA", "failed", detail, f"{fix} Or use --all2all-backend alltoall, which also runs over TCP.")
    elif detail:
        yield Finding("RDMA", "warning", f"{detail}, so NCCL will use TCP between nodes", fix)
    elif needs.direct and not facts.gpu_doorbells:
        fix = 'Load the nvidia module with NVreg_RegistryDwords="PeerMappingOverride=1;", or install GDRCopy.'
        yield Finding("RDMA", "warning", "the driver does not let GPUs drive the NIC, as IBGDA does", fix)
    else:
        yield Finding("RDMA", "ok", ", ".join(nic.name for nic in facts.nics if nic.active and nic.access == "open"))


def _rdma_obstacle(facts: Facts, needs: Needs) -> tuple[str, str] | None:
    given = "Give a container /dev/infiniband (the chart's rdma.resource)"
    if not facts.nics:
        return "there is no RDMA device", f"Install the NIC's driver and rdma-core. {given}."
    if not (present := [nic for nic in facts.nics if nic.access != "missing"]):
        return f"{facts.nics[0].device} is missing", f"Load ib_uverbs. {given}."
    if not (allowed := [nic for nic in present if nic.access == "open"]):
        return f"this user may not open {present[0].device}", "Make it readable and writable for this user."
    if not (active := [nic for nic in allowed if nic.active]):
        return f"no port of {allowed[0].name} is active", "Check the cable and the subnet manager (ibstat)."
    # DeepEP's kernels write mlx5 work queues themselves.
    if needs.transport.startswith("deepep") and not any(nic.driver.startswith("mlx5") for nic in active):
        detail = f"DeepEP needs an mlx5 NIC, and {active[0].name} has the {active[0].driver} driver"
        return detail, "Use ConnectX NICs."
    return None


def _shared_memory(facts: Facts, needs: Needs) -> Iterator[Finding]:
    detail = f"/dev/shm holds {facts.shm >> 20:,} MiB"
    fix = "Give it 1 GiB or more: docker run --shm-size 8g, or the chart's worker.shm."
    # NCCL keeps buffers there for each pair of ranks on a node, and dies of a bus error when it is full.
    if needs.cuda and needs.cards > 1 and facts.shm < GIB // 4:
        yield Finding("shared memory", "failed", detail, fix)
    elif facts.shm < GIB * 0.9:
        yield Finding("shared memory", "warning", detail, fix)
    else:
        yield Finding("shared memory", "ok", detail)


def _memlock(facts: Facts, needs: Needs) -> Iterator[Finding]:
    detail = "unlimited" if facts.memlock is None else f"at most {facts.memlock >> 10:,} KiB may be locked"
    uses_rdma = needs.cuda and needs.spans_nodes and (needs.direct or any(n.access == "open" for n in facts.nics))
    if uses_rdma and facts.memlock is not None and facts.memlock < GIB:
        fix = (
            "RDMA locks its buffers: set memlock to unlimited in /etc/security/limits.conf, or LimitMEMLOCK=infinity "
            "for the container runtime. IPC_LOCK lifts the limit only for a container that runs as root."
        )
        yield Finding("memlock", "failed" if needs.direct else "warning", detail, fix)
    else:
        yield Finding("memlock", "ok", detail)
