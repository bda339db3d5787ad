"""On the head of a cluster from `ray up`: wait for the workers, deploy serve.yaml, and wait until it serves."""

import json
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ray
from ray import serve

from moray.api.serve.handles import CONTROLLER_DEPLOYMENT, BlockingControllerHandle

SERVE_CONFIG = Path(__file__).parents[1] / "serve.yaml"
JOIN_SECONDS = 3600  # a worker may have to boot, and to install CUDA's libraries
LOAD_SECONDS = 4 * 3600


def polls(seconds: float, failure: str) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(1)
    sys.exit(f"After {seconds} s, {failure}.")


def wait_for_workers() -> None:
    """The number of ranks follows by default from the GPUs that are there when the controller starts."""
    cluster = json.loads((Path.home() / "ray_bootstrap_config.yaml").read_text())
    wanted = 1 + sum(kind.get("min_workers", 0) for kind in cluster["available_node_types"].values())
    print(f"Waiting for {wanted} nodes. `ray monitor` shows how the workers fare.", flush=True)
    for _ in polls(JOIN_SECONDS, "some workers have not joined"):
        if sum(node["Alive"] for node in ray.nodes()) >= wanted:
            return


def deploy() -> None:
    if subprocess.run(["serve", "deploy", SERVE_CONFIG], check=False).returncode:
        sys.exit(f"Serve refused {SERVE_CONFIG}.")
    for _ in polls(LOAD_SECONDS, "the model has not loaded"):
        applications = serve.status().applications
        for name, application in applications.items():
            if application.status == "DEPLOY_FAILED":
                sys.exit("\n".join([application.message, *(part.message for part in application.deployments.values())]))
            controller = application.deployments.get(CONTROLLER_DEPLOYMENT)
            if controller and controller.status == "HEALTHY":
                status = BlockingControllerHandle.of(name).status()
                if status["state"] == "failed":
                    sys.exit(f"Moray did not start: {status['error']}")
        if applications and all(application.status == "RUNNING" for application in applications.values()):
            print("Moray is serving.")
            return


if __name__ == "__main__":
    ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
    wait_for_workers()
    deploy()
