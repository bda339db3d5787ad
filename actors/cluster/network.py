"""The network interface for Gloo, NCCL and NVSHMEM."""

import os

import psutil
import ray


def use_ray_interface() -> None:
    """Use the one by which Ray knows this node.

    Gloo would go by the host's name, which may be loopback. NCCL and NVSHMEM would take any `ib*`, routed or not.
    """
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        ours = {item.address for item in addresses}
        if address in ours or (address.startswith("127.") and "127.0.0.1" in ours):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            if ":" in address:
                os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY", "AF_INET6")
    if interfaces := os.environ.get("NCCL_SOCKET_IFNAME"):  # the user's or ours: NVSHMEM reads the same syntax
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", interfaces)
