"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from moray.actors.cluster import private_api
from moray.actors.cluster.reaper import PRIVATE_FOLDER, private_folder
from moray.config.engine import EngineConfig
from moray.errors import MorayError

log = logging.getLogger(__name__)

RANKS_PER_CORE = 4
STARTS = 3
LEAST_DISK_BYTES = 32 << 20
FORWARDED = ("NCCL_", "NVSHMEM_", "GLOO_")


def network_settings() -> dict[str, str]:
    """This process's settings for the communication libraries, which the ranks inherit wherever they run."""
    return {name: value for name, value in os.environ.items() if name.startswith(FORWARDED)}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def connect(config: EngineConfig) -> Iterator[None]:
    """A Ray that the process has already initialised is used as it is, and left running."""
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            if config.ray_address:
                _join(config.ray_address, cleanup)
            else:
                cleanup.enter_context(_private())
        yield


def private_ray_fault() -> str | None:
    """Why the private Ray cannot go on, if it cannot."""
    if ended := private_api.ended_processes():
        return f"Ray's {ended[0]} has ended, and nothing can be served without it. {full_disk() or ''}".strip()
    return None


def full_disk() -> str | None:
    """Of this node. While it is full, Ray can start no process here, and no process's log reaches the driver."""
    folder = Path(private_api.temporary_folder())
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free >= LEAST_DISK_BYTES:
        return None
    return f"The disk of {folder}, where Ray writes, has only {free >> 20} MiB free. Make room, or set RAY_TMPDIR."


def _init(address: str, env: dict[str, str], **options: Any) -> None:
    with private_api.own_signal_handlers():
        ray.init(address, logging_level=logging.ERROR, runtime_env={"env_vars": env}, **options)


def _join(address: str, cleanup: ExitStack) -> None:
    cleanup.callback(ray.shutdown)
    try:
        _init(address, network_settings())
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise MorayError(f"cannot join the Ray cluster at {address}: {error}") from None


def _private() -> ExitStack:
    """A raylet gives up if its agents take over 15 s to load. No setting lifts that, but a try warms the caches."""
    if full := full_disk():
        raise MorayError(full)
    for attempt in range(1, STARTS + 1):
        try:
            with ExitStack() as cleanup:
                _start_private(cleanup)
                return cleanup.pop_all()
        except Exception as error:  # Ray raises nothing narrower
            if "timed out during startup" not in str(error):
                raise
            log.warning("Ray timed out while starting, on try %d of %d", attempt, STARTS)
    raise MorayError("Ray did not start: this machine is too busy, or the disk that holds Python is too slow")


def _start_private(cleanup: ExitStack) -> None:
    home = cleanup.enter_context(private_folder())
    # Ray's head probes the clouds' metadata addresses unless its home holds this file. Workers get the real home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real_home = {"HOME": str(Path.home())}
    inherited = {
        "HOME": str(home),
        PRIVATE_FOLDER: str(home),
        "SPT_NOENV": "1",  # or Ray's agents, in naming themselves, wipe the environment by which the reaper knows them
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # stay on 127.0.0.1, with no route lookup towards the internet
        "RAY_worker_niceness": "0",  # at Ray's 15, ranks and ingress starve beside any other busy process
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    # Some of Ray's ports listen on every interface. Ray read these settings when it was imported, hence the reloads.
    cleanup.callback(private_api.reload_settings)
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    cleanup.enter_context(_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}))
    private_api.reload_settings()
    cleanup.enter_context(private_api.loopback_only())
    cleanup.callback(ray.shutdown)
    with _environment(inherited):
        _init(
            "local", real_home, num_cpus=RANKS_PER_CORE * cores(), include_dashboard=False, object_store_memory=1 << 28
        )


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
