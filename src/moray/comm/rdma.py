"""What a node needs to reach other nodes over RDMA, and the fix where it lacks that."""

from enum import IntEnum
from typing import NamedTuple

from moray.messages.hardware import NodeFacts

LEAST_MEMLOCK = 1 << 30


class Fabric(IntEnum):
    """What something asks of the network between nodes. Each includes those before it."""

    TCP = 0
    RDMA = 1
    GPUDIRECT = 2
    """The NIC reads and writes GPU memory."""
    IBGDA = 3
    """GPU kernels write the NIC's work queues themselves."""


class Obstacle(NamedTuple):
    detail: str
    fix: str


def fabric_obstacle(facts: NodeFacts, needed: Fabric) -> Obstacle | None:
    """The first thing that the node lacks."""
    if needed is Fabric.TCP:
        return None
    given = "Give a container /dev/infiniband (the chart's rdma.resource)"
    if not facts.nics:
        return Obstacle("there is no RDMA device", f"Install the NIC's driver and rdma-core. {given}.")
    if not (present := [nic for nic in facts.nics if nic.access != "missing"]):
        return Obstacle(f"{facts.nics[0].device} is missing", f"Load ib_uverbs. {given}.")
    if not (allowed := [nic for nic in present if nic.access == "open"]):
        return Obstacle(f"this user may not open {present[0].device}", "Make it readable and writable for this user.")
    if not (active := [nic for nic in allowed if nic.active]):
        return Obstacle(f"no port of {allowed[0].name} is active", "Check the cable and the subnet manager (ibstat).")
    if needed is Fabric.IBGDA and not any(nic.driver.startswith("mlx5") for nic in active):
        detail = f"IBGDA needs an mlx5 NIC, and {active[0].name} has the {active[0].driver} driver"
        return Obstacle(detail, "Use ConnectX NICs.")
    if needed >= Fabric.GPUDIRECT and not facts.gpudirect_rdma:
        detail = "the NIC cannot reach GPU memory, since there is neither nvidia-peermem nor dma-buf"
        return Obstacle(detail, "Run `modprobe nvidia-peermem`, or use NVIDIA's open kernel modules on Linux 5.12+.")
    return _ibgda_obstacle(facts) if needed is Fabric.IBGDA else None


def memlock_obstacle(facts: NodeFacts) -> Obstacle | None:
    if facts.memlock is None or facts.memlock >= LEAST_MEMLOCK:
        return None
    return Obstacle(
        f"at most {facts.memlock >> 10:,} KiB may be locked",
        "RDMA locks its buffers: set memlock to unlimited in /etc/security/limits.conf, or LimitMEMLOCK=infinity "
        "for the container runtime. IPC_LOCK lifts the limit only for a container that runs as root.",
    )


def _ibgda_obstacle(facts: NodeFacts) -> Obstacle | None:
    # With GDRCopy in its place, NVSHMEM has the CPU ring the doorbell, and DeepEP's first dispatch hangs.
    if not facts.peer_mapping_override:
        return Obstacle(
            "the driver does not let GPUs drive the NIC, as IBGDA does",
            'Load the nvidia module with NVreg_RegistryDwords="PeerMappingOverride=1;". GDRCopy is no substitute.',
        )
    return None
