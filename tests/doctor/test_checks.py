"""The checks, over made-up device trees and GPUs."""

import os
import resource
from dataclasses import replace
from pathlib import Path

import pytest

from moray.doctor.checks import Needs, check_newcomers_node, check_nodes, compare, examine, examine_layout
from moray.doctor.facts import gather, local_hardware
from moray.errors import MorayError
from moray.messages.groups import BackendNames
from moray.messages.hardware import Gpu
from tests import hardware

H100 = Gpu("NVIDIA H100", 90, peers=frozenset(range(7)))
SUPPORTED = {"python": "3.12.3", "torch": "2.13.0+cu130", "triton": "3.7.1", "sgl-deep-ep": "0.1.2"}
DEEPEP = Needs(cuda=True, transport="deepep_high_throughput", cards=8, spans_nodes=True)
NCCL = replace(DEEPEP, transport="alltoall")


def tree(root, *, nic="mlx5_core", node=True, state="4: ACTIVE", capabilities="0", doorbells=True, linux="6.8.0-1"):
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release\n",
        "proc/driver/nvidia/params": f'RegistryDwords: "{"PeerMappingOverride=1;" * doorbells}"\n',
        "proc/sys/kernel/osrelease": linux,
        "proc/self/status": f"CapPrm:\t0\nCapEff:\t{capabilities}\n",
        **dict.fromkeys([f"dev/nvidia{card}" for card in [*range(8), "ctl"]], ""),
    }
    if nic:
        files["sys/class/infiniband/ib0/ports/1/state"] = state
        files["sys/class/infiniband/ib0/device/infiniband_verbs/uverbs3/dev"] = ""
    if nic and node:
        files["dev/infiniband/uverbs3"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if nic:
        (root / "sys/class/infiniband/ib0/device/driver").symlink_to(f"../../../bus/pci/drivers/{nic}")
    return root


def node(root, **changes):
    """The tree's facts, on a machine that has everything else."""
    healthy = {
        "gpus": (H100,) * 8,
        "torch_cuda": "13.0",
        "tools": dict.fromkeys(["nvcc", "g++", "Python.h"], "/somewhere"),
        "modules": {"triton", "flashinfer", "deep_ep"},
        "versions": SUPPORTED,
        "shm": 16 << 30,
        "memlock": None,
    }
    return replace(gather(root), **healthy | changes)


def problems(facts, needs):
    found = [finding for finding in examine(facts, needs) if finding.level != "ok"]
    assert all(finding.fix for finding in found)
    return [(finding.check, finding.level, f"{finding.detail}. {finding.fix}") for finding in found]


def test_a_healthy_node_passes_every_check(tmp_path):
    facts = node(tree(tmp_path))
    assert (facts.driver, facts.gpu_devices) == ("580.82.07", 8)
    names = "GPUs, driver, compiler, libraries, supported set, peer access, RDMA, shared memory, memlock"
    assert [finding[:2] for finding in examine(facts, DEEPEP)] == [(name, "ok") for name in names.split(", ")]


@pytest.mark.parametrize(
    ("fault", "words", "hurts_nccl"),
    [
        ({"nic": None}, "there is no RDMA device", True),
        ({"node": False}, "/dev/infiniband/uverbs3 is missing", True),
        ({"state": "1: DOWN"}, "no port of ib0 is active", True),
        ({"nic": "efa"}, "IBGDA needs an mlx5 NIC, and ib0 has the efa driver", False),
        ({"doorbells": False}, "PeerMappingOverride=1", False),
        ({"linux": "5.4.0-200-generic"}, "modprobe nvidia-peermem", False),
    ],
)
def test_rdma_faults_stop_deepep_between_nodes_only(tmp_path, fault, words, hurts_nccl):
    facts = node(tree(tmp_path, **fault))
    [(check, level, text)] = problems(facts, DEEPEP)
    assert (check, level) == ("RDMA", "failed") and words in text and "--all2all-backend alltoall" in text
    assert not problems(facts, replace(DEEPEP, spans_nodes=False))
    assert [(level, "TCP" in text) for _, level, text in problems(facts, NCCL)] == [("warning", True)] * hurts_nccl


def test_auto_is_warned_of_what_costs_it_deepep_and_nvshmem_stays_on_one_node(tmp_path):
    facts = node(tree(tmp_path, nic="efa"))
    [(check, level, text)] = problems(facts, replace(DEEPEP, transport="auto"))
    assert (check, level) == ("RDMA", "warning") and "so DeepEP cannot cross nodes" in text
    assert "--expert-parallel-size" in str(problems(facts, replace(DEEPEP, transport="nvshmem")))


def test_the_layout_is_judged_as_the_server_would():
    spread = hardware.group_on(hardware.node(), hardware.node(4), hardware.node(4))
    found = [examine_layout(spread, name)[0] for name in ("auto", "deepep_low_latency", "alltoall")]
    assert [finding.level for finding in found] == ["warning", "failed", "ok"]
    assert all("8 + 4 + 4" in finding.detail for finding in found)


def test_whatever_is_outside_the_supported_set_is_named(tmp_path):
    versions = {"torch": "2.16.0", "triton": "3.7.1", "nvidia-nvshmem-cu13": "3.8.0"}
    facts = node(tree(tmp_path), versions=versions)
    (check, level, text), rdma = problems(facts, DEEPEP)
    assert (check, level) == ("supported set", "warning") and "triton" not in text
    for words in ("torch is 2.16.0, not 2.13.0", "nvidia-nvshmem-cu13 is 3.8.0, not 3.4.5", "deep_ep is not the build"):
        assert words in text
    assert rdma[:2] == ("RDMA", "failed") and "wrong queue pairs" in rdma[2]


def test_a_device_that_may_not_be_opened(tmp_path, monkeypatch):
    access = os.access  # root may open anything, so the file's mode would not do
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "uverbs3" and access(path, mode))
    [(_, level, text)] = problems(node(tree(tmp_path)), DEEPEP)
    assert level == "failed" and "may not open /dev/infiniband/uverbs3" in text


def test_gdrcopy_does_not_stand_in_for_the_drivers_setting_and_peermem_does_for_dma_buf(tmp_path):
    root = tree(tmp_path, doorbells=False, linux="4.18.0")
    (root / "dev/gdrdrv").touch()
    (root / "sys/module/nvidia_peermem").mkdir(parents=True)
    (root / "sys/module/nvidia_peermem/version").touch()
    [(_, level, text)] = problems(node(root), DEEPEP)
    assert level == "failed" and "PeerMappingOverride=1" in text


@pytest.mark.parametrize(("capabilities", "limit"), [("0", 65536), ("0000000000004000", None)])
def test_ipc_lock_lifts_the_memlock_limit(tmp_path, monkeypatch, capabilities, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert gather(tree(tmp_path, capabilities=capabilities)).memlock == limit


@pytest.mark.parametrize(
    ("changes", "check", "words"),
    [
        ({"memlock": 65536}, "memlock", "LimitMEMLOCK=infinity"),
        ({"shm": 64 << 20}, "shared memory", "64 MiB. Give it 1 GiB or more: docker run --shm-size"),
        ({"gpus": (H100._replace(peers=frozenset(range(3))),) * 8}, "peer access", "nvidia-smi topo"),
        ({"gpus": (H100._replace(capability=80),) * 8}, "GPUs", "needs 9.0"),
        ({"gpus": (), "torch_cuda": None}, "GPUs", "Install torch for CUDA"),
        ({"gpus": (), "gpu_devices": 0}, "GPUs", "--gpus all"),
        ({"gpus": (), "driver": "550.1"}, "driver", "Install driver 580"),
        ({"tools": {"nvcc": None, "g++": "g++"}}, "compiler", "CUDA_HOME"),
        ({"modules": {"triton"}}, "libraries", "pip install -c constraints.txt '.[deepep]'"),
    ],
)
def test_each_failure_has_its_fix(tmp_path, changes, check, words):
    name, level, text = problems(node(tree(tmp_path), **changes), DEEPEP)[-1]
    assert (name, level) == (check, "failed") and words in text


def test_a_group_is_refused_only_for_what_its_back_ends_need(tmp_path, caplog):
    def check(transport, *nodes):
        check_nodes(hardware.group_on(*nodes), BackendNames(transport, "moray", "hopper", True, False))

    root = tree(tmp_path, nic=None)
    with pytest.raises(MorayError, match=r"no RDMA device.*shared memory on 10\.0\.0\.2: .* 64 MiB.*worker\.shm"):
        check("deepep_high_throughput", node(root), node(root, shm=64 << 20))
    check("deepep_high_throughput", node(root, memlock=65536))
    check_nodes(local_hardware("cpu", 2), BackendNames("alltoall", "torch", "torch", False, True))
    assert not caplog.text
    check("alltoall", node(root), node(root))
    assert caplog.text.count("NCCL will use TCP between nodes") == 1


def test_skew_between_nodes(tmp_path):
    one = node(tree(tmp_path))
    head = replace(one, gpus=(), driver=None)
    assert [finding.level for finding in compare({"a": one, "b": one, "head": head})] == ["ok"]
    other = replace(one, versions=one.versions | {"torch": "2"}, driver="590.1")
    assert [(finding.level, finding.detail) for finding in compare({"a": one, "b": other})] == [
        ("failed", "torch differs: 2.13.0+cu130 on a, 2 on b"),
        ("warning", "driver differs: 580.82.07 on a, 590.1 on b"),
    ]


def test_a_replacement_is_not_refused_for_a_node_that_its_groups_transport_cannot_reach():
    group = hardware.group_on(hardware.node(1), hardware.node(1))
    backends = BackendNames("nvshmem", "moray", "hopper", hopper=True, reformable=True)
    with pytest.raises(MorayError, match="cannot reach another node"):
        check_nodes(group, backends)
    check_newcomers_node(group, backends, group.ranks[1].node_id)
