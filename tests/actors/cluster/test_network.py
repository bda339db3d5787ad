"""The network interface that a rank gives Gloo, NCCL and NVSHMEM."""

import os
from types import SimpleNamespace

import psutil
import pytest
import ray

from moray.actors.cluster.network import use_ray_interface

INTERFACES = {"ib0": "192.0.2.9", "eth1": "192.0.2.2", "eth2": "2001:db8::2"}


@pytest.mark.parametrize(
    ("address", "given", "expected"),
    [
        ("192.0.2.2", {}, ["eth1", "=eth1", "=eth1", None]),
        ("2001:db8::2", {}, ["eth2", "=eth2", "=eth2", "AF_INET6"]),
        ("192.0.2.2", {"NCCL_SOCKET_IFNAME": "bond"}, ["eth1", "bond", "bond", None]),
    ],
)
def test_all_three_take_rays_unless_the_user_names_one(monkeypatch, address, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: address)
    found = {name: [SimpleNamespace(address=one)] for name, one in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    use_ray_interface()
    names = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    names += ["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY"]
    assert [os.environ.get(name) for name in names] == expected
