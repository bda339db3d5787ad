"""The checks, over made-up device trees and GPUs."""

import os
import resource
from dataclasses import replace
from pathlib import Path

import pytest

from moray.config.engine import EngineConfig
from moray.doctor import checks
from moray.doctor.checks import Needs, check_node, compare, examine
from moray.doctor.facts import Gpu, gather
from moray.errors import MorayError

H100 = Gpu("NVIDIA H100", 90, peers=7)
DEEPEP = Needs(cuda=True, transport="deepep_high_throughput", cards=8, spans_nodes=True)
NCCL = replace(DEEPEP, transport="alltoall")


def tree(root, *, nic="mlx5_core", node=True, state="4: ACTIVE", capabilities="0", doorbells=True):
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release\n",
        "proc/driver/nvidia/params": f'RegistryDwords: "{"PeerMappingOverride=1;" * doorbells}"\n',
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
        "versions": dict.fromkeys(["python", "torch", "triton", "flashinfer", "deep_ep"], "1"),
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
    assert [(finding.check, finding.level) for finding in examine(facts, DEEPEP)] == [
        (check, "ok")
        for check in ("GPUs", "driver", "compiler", "libraries", "peer access", "RDMA", "shared memory", "memlock")
    ]


@pytest.mark.parametrize(
    ("fault", "words", "hurts_nccl"),
    [
        ({"nic": None}, "there is no RDMA device", True),
        ({"node": False}, "/dev/infiniband/uverbs3 is missing", True),
        ({"state": "1: DOWN"}, "no port of ib0 is active", True),
        ({"nic": "efa"}, "DeepEP needs an mlx5 NIC, and ib0 has the efa driver", False),
    ],
)
def test_rdma_faults_stop_deepep_between_nodes_only(tmp_path, fault, words, hurts_nccl):
    facts = node(tree(tmp_path, **fault))
    [(check, level, text)] = problems(facts, DEEPEP)
    assert (check, level) == ("RDMA", "failed") and words in text and "--all2all-backend alltoall" in text
    assert not problems(facts, replace(DEEPEP, spans_nodes=False))
    assert [(level, "TCP" in text) for _, level, text in problems(facts, NCCL)] == [("warning", True)] * hurts_nccl


def test_auto_means_deepep_where_it_is_installed_and_nvshmem_stays_on_one_node(tmp_path):
    facts, auto = node(tree(tmp_path, nic=None)), replace(DEEPEP, transport="auto")
    assert problems(facts, auto)[0][:2] == ("RDMA", "failed")
    assert problems(replace(facts, versions={"triton": "1", "flashinfer": "1"}), auto)[0][:2] == ("RDMA", "warning")
    assert "--expert-parallel-size" in str(problems(facts, replace(DEEPEP, transport="nvshmem")))


def test_a_device_that_may_not_be_opened(tmp_path, monkeypatch):
    access = os.access  # root may open anything, so the file's mode would not do
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "uverbs3" and access(path, mode))
    [(_, level, text)] = problems(node(tree(tmp_path)), DEEPEP)
    assert level == "failed" and "may not open /dev/infiniband/uverbs3" in text


def test_a_driver_without_ibgda_is_reported(tmp_path):
    [(_, level, text)] = problems(node(tree(tmp_path, doorbells=False)), DEEPEP)
    assert level == "warning" and "PeerMappingOverride=1" in text


@pytest.mark.parametrize(("capabilities", "limit"), [("0", 65536), ("0000000000004000", None)])
def test_ipc_lock_lifts_the_memlock_limit(tmp_path, monkeypatch, capabilities, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert gather(tree(tmp_path, capabilities=capabilities)).memlock == limit


@pytest.mark.parametrize(
    ("changes", "check", "words"),
    [
        ({"memlock": 65536}, "memlock", "LimitMEMLOCK=infinity"),
        ({"shm": 64 << 20}, "shared memory", "64 MiB. Give it 1 GiB or more: docker run --shm-size"),
        ({"gpus": (H100._replace(peers=3),) * 8}, "peer access", "nvidia-smi topo"),
        ({"gpus": (H100._replace(capability=80),) * 8}, "GPUs", "needs 9.0"),
        ({"gpus": (), "torch_cuda": None}, "GPUs", "Install torch for CUDA"),
        ({"gpus": (), "gpu_devices": 0}, "GPUs", "--gpus all"),
        ({"gpus": (), "driver": "550.1"}, "driver", "Install driver 580"),
        ({"tools": {"nvcc": None, "g++": "g++"}}, "compiler", "CUDA_HOME"),
        ({"versions": {"triton": "1", "flashinfer": "1"}}, "libraries", "pip install '.[deepep]'"),
    ],
)
def test_each_failure_has_its_fix(tmp_path, changes, check, words):
    name, level, text = problems(node(tree(tmp_path), **changes), DEEPEP)[-1]
    assert (name, level) == (check, "failed") and words in text


def test_a_rank_is_refused_only_for_what_its_back_ends_need(tmp_path, monkeypatch, caplog):
    def check(transport, node_ranks, ranks=16, device="cuda", **changes):
        monkeypatch.setattr(checks, "gather", lambda: node(root, **changes))
        config = EngineConfig(model="m", device=device, data_parallel_size=ranks).settle(16)
        check_node(config, transport, node_ranks, spans_nodes=node_ranks < ranks)

    root = tree(tmp_path, nic=None)
    with pytest.raises(MorayError, match=r"no RDMA device.*shared memory: /dev/shm holds 64 MiB.*worker\.shm"):
        check("deepep_high_throughput", 8, shm=64 << 20)
    check("deepep_high_throughput", 8, ranks=8, memlock=65536)
    check("alltoall", 8, device="cpu", shm=64 << 20, gpus=())
    assert not caplog.text
    check("alltoall", 8)
    assert "NCCL will use TCP between nodes" in caplog.text


def test_skew_between_nodes(tmp_path):
    one = node(tree(tmp_path))
    head = replace(one, gpus=(), driver=None)
    assert [finding.level for finding in compare({"a": one, "b": one, "head": head})] == ["ok"]
    other = replace(one, versions=one.versions | {"torch": "2"}, driver="590.1")
    assert [(finding.level, finding.detail) for finding in compare({"a": one, "b": other})] == [
        ("failed", "torch differs: 1 on a, 2 on b"),
        ("warning", "driver differs: 580.82.07 on a, 590.1 on b"),
    ]
