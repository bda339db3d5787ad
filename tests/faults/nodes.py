"""A private Ray of two nodes on this machine, with two CPUs each."""

from contextlib import contextmanager, suppress

import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from moray.actors.cluster import connection as cluster
from moray.config.engine import EngineConfig
from tests.server import wait_until

WORKER = "127.0.0.2"


class Worker:
    def __init__(self, address=WORKER, num_cpus=2, num_gpus=None):
        self.address = address
        self._params = {"node_ip_address": address, "num_cpus": num_cpus, "num_gpus": num_gpus}

    def start(self):
        """On a busy host a raylet may give up on its agents, as that of Moray's private Ray does."""
        address = ray.get_runtime_context().gcs_address
        for tries_left in reversed(range(cluster.STARTS)):
            params = RayParams(gcs_address=address, object_store_memory=1 << 27, **self._params)
            self._node = Node.__new__(Node)  # so that the processes of a failed start can be ended
            try:
                self._node.__init__(params, head=False, shutdown_at_exit=False)
                break
            except Exception as error:
                self.kill()
                if not tries_left or "timed out during startup" not in str(error):
                    raise
        wait_until(lambda: any(node["NodeID"] == self._node.node_id and node["Alive"] for node in ray.nodes()))

    def restart_after_losing_its_raylet(self):
        [raylet] = self._node.all_processes["raylet"]
        orphans = psutil.Process(raylet.process.pid).children(recursive=True)
        raylet.process.kill()
        wait_until(lambda: not any(node["NodeID"] == self._node.node_id and node["Alive"] for node in ray.nodes()))
        for process in orphans:  # Ray's agents would linger for a minute
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._node.kill_all_processes(check_alive=False)
        self.start()

    def kill(self):
        """As a power cut does."""
        started = [info.process for infos in self._node.all_processes.values() for info in infos]
        for root in [psutil.Process(process.pid) for process in started if process.poll() is None]:
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._node.kill_all_processes(check_alive=False)


@contextmanager
def two_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "RANKS_PER_CORE", 2)
        patch.setattr(cluster, "cores", lambda: 1)
        patch.setenv("RAY_health_check_period_ms", "500")  # Ray takes five of these to declare a node dead
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        with cluster.connect(EngineConfig(model="none")):
            patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            worker = Worker()
            worker.start()
            try:
                wait_until(lambda: ray.cluster_resources().get("CPU") == 4)
                yield worker
            finally:
                worker.kill()


def living_actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]


def replica(deployment):
    """The process of one of a Serve deployment's replicas."""
    return psutil.Process(next(actor["Pid"] for actor in living_actors() if f"#{deployment}#" in actor["Name"]))


def assert_nothing_is_reserved(cpus=4):
    wait_until(lambda: ray.available_resources().get("CPU") == cpus)
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"})
