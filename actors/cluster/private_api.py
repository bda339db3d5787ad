"""Every use of Ray's private API. Check these when the supported version of Ray changes."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants, utils, worker
from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.state import available_resources_per_node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup, placement_group

NAMESPACE = "moray"


def reload_settings() -> None:
    """Ray reads its environment variables once, when it is imported."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Meanwhile a Ray that this process starts stays on 127.0.0.1."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def own_signal_handlers() -> Iterator[None]:
    """Meanwhile `ray.init` leaves SIGTERM to this process's own handler, if it has one."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before, utils.set_sigterm_handler = utils.set_sigterm_handler, lambda sigterm_handler: None
    try:
        yield
    finally:
        utils.set_sigterm_handler = before
        signal.signal(signal.SIGTERM, handler)  # over that of Ray's C++ code, which prints a stack


def temporary_folder() -> str:
    """Where a Ray that this process starts will keep its sockets and logs."""
    folder: str = get_default_system_temp_dir()
    return folder


def ended_processes() -> list[str]:
    """Of those that this process has started for Ray, and that Ray cannot do without."""
    vital = ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER
    return [kind for kind, _ in worker._global_node.dead_processes() if kind in vital]  # type: ignore[attr-defined]


def take_worker_output(take: Callable[[str, str, bool], None]) -> None:
    """In place of Ray's printing, which adds prefixes and folds repeats.

    `take` gets each line of the cluster's workers, the name of its actor's class, and whether it is of another job.
    """
    ours = worker.global_worker.current_job_id.hex()
    worker.global_worker._filter_logs_by_job = False

    def print_batch(batch: dict[str, Any], ignore_prefix: bool = True) -> None:
        lines = batch.get("lines", [])
        for text in worker.filter_autoscaler_events(lines) if batch.get("pid") == "autoscaler" else lines:
            for line in text.split("\n"):
                take(line, batch.get("actor_name") or "", (batch.get("job") or ours) != ours)

    vars(worker)["print_to_stdstream"] = print_batch  # for the errors that Ray's own processes publish
    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    global_worker_stdstream_dispatcher.add_handler("ray_print_logs", print_batch)


def free_resources_by_node() -> dict[str, dict[str, float]]:
    free: dict[str, dict[str, float]] = available_resources_per_node()
    return free


def placement_group_near(bundles: list[dict[str, float]], node_id: str | None, **options: Any) -> PlacementGroup:
    """On one node, and on this one if it has room. Without a node, on as few as will do."""
    strategy = "STRICT_PACK" if node_id else "PACK"
    group: PlacementGroup = placement_group(bundles, strategy, _soft_target_node_id=node_id, **options)
    return group


def store_put(name: str, text: str, *, overwrite: bool = True) -> None:
    """In the key-value store on Ray's head node."""
    internal_kv._internal_kv_put(name, text, overwrite, namespace=NAMESPACE)


def store_get(name: str) -> bytes | None:
    text: bytes | None = internal_kv._internal_kv_get(name, namespace=NAMESPACE)
    return text


def store_delete(name: str) -> None:
    internal_kv._internal_kv_del(name, namespace=NAMESPACE)
