"""A Ray cluster whose GPUs are pretended. The real controller and ranks run on it, and compute on the CPU."""

import os
import pickle
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from moray.actors import rank_actor, rank_handle
from moray.actors.cluster import connection as cluster
from moray.actors.rank.process import RankProcess
from moray.actors.rank_actor import RankActor
from moray.config.engine import EngineConfig
from moray.messages.hardware import RankHardware

FOLDER = "MORAY_TEST_PRETENCE"


@dataclass
class Pretence:
    facts: dict
    """By the node's address."""
    faults: dict = field(default_factory=dict)
    """By what goes wrong, the card on which it does."""


class PretendProcess(RankProcess):
    """It writes what it does to a file, as lines of `pid node card event`."""

    def _note(self, event):
        with (Path(os.environ[FOLDER]) / "events").open("a") as events:
            events.write(f"{os.getpid()} {self.location.node} {self.location.card} {event}\n")

    def survey(self):
        self._configure_network()
        self._pretence = pickle.loads((Path(os.environ[FOLDER]) / "pretence").read_bytes())
        self._note(f"bootstrap{os.environ['NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME'].lstrip('=')}")
        where = self.location
        return RankHardware(where.node_id, where.node, where.card, self._pretence.facts[where.node])

    def load(self, *arguments):
        self._note("load")
        return super().load(*arguments)

    def take_over(self, *arguments):
        if self._has("the standby crashes as it takes over"):
            os._exit(1)
        return super().take_over(*arguments)

    def _use_device(self):
        import torch

        if not hasattr(self, "_patched"):
            self._patched = True
            self._pretend_nccl()
            self._pretend_libraries()
        return torch.device("cpu")

    def _has(self, fault):
        return self._pretence.faults.get(fault) == self.location.card

    def _pretend_nccl(self):
        import torch
        import torch.distributed as dist

        from moray.comm.group import Group

        new_group, init = dist.new_group, Group.__init__

        def new_nccl_group(backend, timeout):
            """It binds as torch 2.15 does."""
            cards = len(self._pretence.facts[self.location.node].gpus)
            self._note(f"nccl{dist.get_node_local_rank(dist.get_rank()) % cards}")
            return new_group(backend="gloo", timeout=timeout)

        def init_on_card(group, store, rank, size, device, timeout):
            init(group, store, rank, size, torch.device(self.location.device), timeout)
            group.device, group._nccl = device, []

        dist.new_group, Group.__init__ = new_nccl_group, init_on_card

    def _pretend_libraries(self):
        from moray.attention.reference import TorchAttention
        from moray.engine.setup import kv_cache as kv
        from tests.moe.standins import deepep, ipc

        def build_attention(name, spec, cache, *_, **__):
            if name == "flashinfer_mla" and self._has("flashinfer compiles nothing"):
                raise RuntimeError("ninja failed")
            return TorchAttention(spec, cache)

        kv.build_attention = build_attention
        ipc.install(os.environ[FOLDER])
        if self._has("deep_ep does not import"):
            return
        buffer = deepep.install(deepep.WITH_NVFP4).Buffer
        init = buffer.__init__

        def open_buffer(*arguments, **options):
            if options["low_latency_mode"] and self._has("low latency raises"):
                raise RuntimeError("NVSHMEM did not start")
            if self._has("the first buffer crashes") and not (crashed := Path(os.environ[FOLDER], "crashed")).exists():
                crashed.touch()
                os._exit(1)
            if self._has("every buffer hangs"):
                time.sleep(3600)
            init(*arguments, **options)

        buffer.__init__ = open_buffer
        for name in ("dispatch", "combine", "low_latency_dispatch", "low_latency_combine"):
            setattr(buffer, name, _waiting_for_lost_peers(getattr(buffer, name)))


def _waiting_for_lost_peers(call):
    """As DeepEP's kernels do. The stand-in runs on Gloo, which raises."""

    @wraps(call)
    def waiting(*arguments, **options):
        try:
            return call(*arguments, **options)
        except RuntimeError as error:
            if "gloo" in str(error):
                time.sleep(3600)
            raise

    return waiting


class PretendRank(RankActor):
    def __init__(self, *arguments):
        rank_actor.RankProcess = PretendProcess  # in the rank's own process
        super().__init__(*arguments)


class PretendCluster:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup, self.addresses = folder, cleanup, []

    def add(self, gpus):
        from tests.faults.nodes import Worker

        self.addresses.append(address := f"127.0.0.{len(self.addresses) + 2}")
        worker = Worker(address, num_cpus=gpus, num_gpus=gpus)
        worker.start()
        self._cleanup.callback(worker.kill)
        return address

    def pretend(self, facts, faults=None):
        """For the ranks that start from now on."""
        (self._folder / "pretence").write_bytes(pickle.dumps(Pretence(facts, faults or {})))

    @contextmanager
    def only(self, facts, faults=None):
        """Meanwhile the other nodes' GPUs are taken. `facts` may name a node that has yet to join."""
        self.pretend(facts, faults)
        (self._folder / "events").write_text("")
        others = [node for node in ray.nodes() if node["NodeManagerAddress"] in set(self.addresses) - set(facts)]
        taken = [
            placement_group([{"GPU": node["Resources"]["GPU"], f"node:{node['NodeManagerAddress']}": 0.01}])
            for node in others
        ]
        ray.get([group.ready() for group in taken])
        try:
            yield
        finally:
            for group in taken:
                remove_placement_group(group)

    def events(self, kind):
        """(pid, node, card, the rest of the event) for each that begins so."""
        lines = map(str.split, (self._folder / "events").read_text().splitlines())
        return [
            (int(pid), node, int(card), event.removeprefix(kind))
            for pid, node, card, event in lines
            if event.startswith(kind)
        ]


@contextmanager
def pretend_cluster(folder):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup:
        patch.setattr(rank_handle, "RankActor", PretendRank)
        patch.setenv(FOLDER, str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that the head has none, even on a machine that has
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.delenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", raising=False)
        cleanup.enter_context(cluster.connect(EngineConfig(model="none")))
        patch.delenv("CUDA_VISIBLE_DEVICES")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        yield PretendCluster(folder, cleanup)
