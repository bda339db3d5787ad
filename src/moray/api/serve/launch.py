"""The deployment that `moray serve` runs, on the Ray that its process is connected to."""

import logging
import os
import secrets
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from moray import logs
from moray.actors.cluster.ownership import remove_all
from moray.api.access import is_loopback
from moray.api.serve.deployments import QUIET, Home, MakeController, application
from moray.api.serve.handles import BlockingControllerHandle
from moray.api.serve.listener import bind
from moray.api.serve.output import gather
from moray.api.tracing import OtlpTracer
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from moray.frontend.frontend import Frontend

log = logging.getLogger(__name__)

STATUS_SECONDS = 60
NO_WARNINGS = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}  # Serve warns of itself


class Server:
    """A context manager. Entering returns once the port answers, while the model may still be loading."""

    def __init__(self, config: ServeConfig, make_controller: MakeController | None = None) -> None:
        """Finds the faults that need no Ray: the port, the tokenizer, the chat template, the traces' exporter."""
        self._config = config
        self._make_controller = make_controller
        self._cleanup = ExitStack()
        with bind(config.host, config.port, shared=False) as probe:
            self._address: str = probe.getsockname()[0]
        Frontend(config)
        if config.otlp_traces_endpoint:
            OtlpTracer(config).close()
        if not is_loopback(self._address) and not config.api_key:
            log.warning("anyone who can reach %s can use this server; set --api-key.", config.url)

    def __enter__(self) -> Self:
        config = self._config
        home, deployment = Home(ray.get_runtime_context().get_node_id(), os.getpid()), secrets.token_hex(8)
        name = f"moray-{home.node[:8]}-{config.port}-{home.pid}"
        logging.getLogger("ray.serve").addFilter(_is_error)
        if logs.configured():
            logs.adopt("ray", "ray.serve")
            gather(logs.relay, name)
        with ExitStack() as cleanup:
            if not _serve_is_running():
                if config.ray_address:  # a private Ray takes Serve down with it
                    cleanup.callback(_stop_serve_if_unused)
                serve.start(proxy_location="Disabled", logging_config=QUIET, controller_options=NO_WARNINGS)
            bind(config.host, config.port, shared=False).close()  # Ray took some seconds to start
            cleanup.callback(remove_all, deployment)  # the ranks of a controller that is lost just then
            cleanup.callback(serve.delete, name)
            try:
                app = application(
                    config, listen=True, home=home, make_controller=self._make_controller, name=deployment
                )
                serve.run(app, name=name, route_prefix=None)
            except RuntimeError as error:
                raise MorayError(f"the server did not start: {str(error).strip().splitlines()[-1]}") from error
            self._controller = BlockingControllerHandle.of(name)
            cleanup.callback(self._stop_ranks)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(RayError, RayServeException):  # Ray went first, and took the application with it
            self._cleanup.close()

    def status(self) -> dict[str, Any]:
        """The controller's. While Serve replaces a lost controller, the state is `recovering`."""
        try:
            return self._controller.status(timeout=STATUS_SECONDS)
        except (RayError, TimeoutError):
            return {"state": "recovering", "error": None, "groups": []}

    def wait_ready(self) -> None:
        """Until /health answers 200. Raises the controller's error if the ranks fail to start."""
        while True:
            status = self.status()
            if status["state"] in ("failed", "stopped"):
                raise MorayError(status["error"] or "the server was stopped")
            # Each connection reaches one replica, and they learn of a change at nearly the same moment.
            if status["state"] == "serving" and all(self._healthy() for _ in range(4 * self._config.api_server_count)):
                return
            time.sleep(0.1)

    def drain(self) -> int:
        """Turn new requests away and wait for the open ones. Gives the number that outlast --shutdown-timeout."""
        begun = self._controller.begin_drain()
        return self._controller.finish_drain(begun, timeout=self._config.shutdown_timeout + STATUS_SECONDS)

    def _healthy(self) -> bool:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._address, self._address)
        with closing(HTTPConnection(host, self._config.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False

    def _stop_ranks(self) -> None:
        with suppress(TimeoutError):  # `remove_all` ends them too
            self._controller.stop(timeout=30)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


def _stop_serve_if_unused() -> None:
    if not serve.status().applications:
        serve.shutdown()
