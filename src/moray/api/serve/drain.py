"""Draining the deployments of the Ray cluster that this process is connected to."""

import ray
from ray import serve

from moray.errors import MorayError


def drain(*, this_node: bool) -> int:
    """Gives the number of requests that were still open at their deployment's timeout."""
    applications = serve.status().applications
    found = [name for name, app in applications.items() if app.deployments.keys() == {"controller", "ingress"}]
    if not found:
        raise MorayError("Moray is not deployed on this Ray cluster")
    node = ray.get_runtime_context().get_node_id() if this_node else None
    try:
        answers = [serve.get_deployment_handle("controller", name).drain.remote(node) for name in found]
        return sum(answer.result() for answer in answers)
    except ray.exceptions.RayError as error:
        raise MorayError(f"the controller was lost during the drain ({type(error).__name__})") from None
