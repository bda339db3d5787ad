"""The Ray Serve application: one controller, and the ingress replicas in front of it."""

import asyncio
import gc
import logging
import os
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import psutil
import ray
from ray import serve
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moray import logs
from moray.actors.cluster.ownership import keep_lease
from moray.actors.cluster.serve_proxy import DIRECT_INGRESS
from moray.actors.controller import Controller
from moray.actors.state_store import PinStore
from moray.api.access import BrowserMiddleware
from moray.api.app import METRICS_TYPE, Api
from moray.api.serve.handles import CONTROLLER_DEPLOYMENT, INGRESS_DEPLOYMENT, ControllerHandle
from moray.api.serve.heartbeat import IngressHeartbeat, IngressRegistry, digest, keep_reporting
from moray.api.serve.listener import Listener, bind
from moray.api.serve.prefix_sync import PrefixSync, SentPrompts, share_prefixes
from moray.api.serve.proxy import guard_proxies, keep_guarding_proxies, through_proxy
from moray.client.dispatcher import Dispatcher
from moray.config.serve import ServeConfig
from moray.errors import ModelChanged, MorayError
from moray.frontend.chat_template import read_template
from moray.frontend.frontend import Frontend
from moray.messages.status import Topology
from moray.metrics.build import build_info
from moray.metrics.exposition import Exposition
from moray.metrics.http import HttpTally
from moray.metrics.requests import Tally
from moray.metrics.stats import PeriodicStats

log = logging.getLogger(__name__)

MakeController = Callable[[ServeConfig], Controller]
QUIET = {"log_level": "ERROR", "enable_access_log": False}
STATS_SECONDS = 10.0
FIRST_TOPOLOGY_SECONDS = 30.0
"""After this long without a controller, an ingress replica listens anyway, so that probes get an answer."""
FROZEN_SECONDS = (10.0, 30.0)
"""A silent controller or ingress replica is replaced after --step-timeout, within these bounds."""
LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(64 << 20), "RAY_ROTATION_BACKUP_COUNT": "2"}
PROXY_QUEUE = 8192
"""Requests that may wait in a proxy of Serve's while no ingress replica runs."""
OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 1_000_000,  # the ingress has a queue limit of its own, which answers 429
    "logging_config": QUIET,
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 1,
}


class Home(NamedTuple):
    """Where `moray serve` runs: the controller and the ingress run on that node, and end with that process."""

    node: str
    pid: int


class ControllerReplica:
    """The controller as a deployment, with what the ingress replicas share. handles.py makes the calls.

    `rebalance`, `scale` and `profile` return a refusal, since Serve would log a traceback if it were raised.
    """

    async def __init__(self, config: ServeConfig, name: str, make_controller: MakeController, owned: bool) -> None:  # type: ignore[misc]
        """`owned` says that `moray serve` started it."""
        logs.configure(config.log_settings, "controller")
        if not owned:
            log.info("Moray %s is starting %s", build_info()["version"], config.model)
        self._config = config
        self._owned = owned
        self._registry = IngressRegistry(config, name)
        self._prefixes = PrefixSync()
        self._controller = make_controller(config)
        if config.metrics_port:
            routes = BrowserMiddleware(Starlette(routes=[Route("/metrics", self._scrape)]), config)
            self._listener = Listener(routes, bind(config.host, config.metrics_port, shared=True))
        await self._controller.start()
        self._stats = None if config.disable_log_stats else asyncio.create_task(self._log_stats())

    async def topology(self, known_version: int) -> Topology:
        return await self._controller.topology(known_version)

    async def status(self) -> dict[str, Any]:
        return await self._controller.status()

    async def rebalance(self) -> dict[str, Any] | MorayError:
        try:
            return await self._controller.rebalance()
        except MorayError as refusal:
            return refusal

    async def scale(self, replicas: int) -> MorayError | None:
        try:
            await self._controller.scale(replicas)
        except MorayError as refusal:
            return refusal
        return None

    async def profile(self, on: bool) -> dict[str, Any] | MorayError:
        try:
            return await self._controller.profile(on, self._config.profiler_config)
        except MorayError as refusal:
            return refusal

    async def stop(self) -> None:
        await self._controller.stop()

    async def report(self, heartbeat: IngressHeartbeat, tallies: dict[int, Tally], http: HttpTally) -> bool:
        self._registry.http.add(http)
        return self._registry.report(heartbeat, tallies)

    async def drain(self, node: str | None) -> int:
        return await self._registry.drain(node)

    async def post_prefixes(self, client: str, prompts: SentPrompts) -> None:
        await self._prefixes.post(client, prompts)

    async def read_prefixes(self, client: str, seen: int) -> tuple[int, SentPrompts]:
        return await self._prefixes.read(client, seen)

    async def metrics(self) -> str:
        groups = (await self._controller.status())["groups"]
        exposition = Exposition(self._config, self._registry.requests, self._registry.http, groups)
        return exposition.text() + await self._controller.metrics()

    async def check_health(self) -> None:
        """After a failed start `moray serve` exits. Without it, Serve has to hear of the failure, and try again."""
        topology = await self._controller.topology()
        if topology.state == "failed" and not self._owned:
            log.critical("%s", topology.error)
            raise MorayError(topology.error)

    async def _log_stats(self) -> NoReturn:
        stats, since = PeriodicStats(self._registry.requests, self._config.tensor_parallel_size), time.monotonic()
        while True:
            await asyncio.sleep(STATS_SECONDS)
            groups = (await self._controller.status())["groups"]
            before, since = since, time.monotonic()
            if figures := stats.take(groups, since - before):
                log.info("stats", extra=logs.fields(**figures))

    async def _scrape(self, request: Request) -> Response:
        return Response(await self.metrics(), media_type=METRICS_TYPE)

    async def __del__(self) -> None:
        await self._controller.stop()


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, name: str, controller_deployment: Any, listen: bool, owner: int | None
    ) -> None:
        """`owner` is the process id of the `moray serve` that started it, if one did."""
        logs.configure(config.log_settings, "ingress")
        sys.setswitchinterval(0.0005)  # so that a thread at work on a large request holds up no stream
        context = serve.get_replica_context()
        if DIRECT_INGRESS and not listen:
            raise MorayError("behind Serve's HAProxy or direct ingress Moray cannot keep its limits; give it a `port`")
        proxied = owner is None and not DIRECT_INGRESS  # `moray serve` gives its application no route
        if proxied:  # first of all, since the proxies queue requests while the model loads
            await guard_proxies(context.app_name)
        pins = PinStore(name)
        pin = await asyncio.to_thread(pins.pin, config)
        try:
            frontend = await asyncio.to_thread(Frontend, config, context.rank.rank if context.rank else 0, pin)
        except ModelChanged as error:
            log.warning("An ingress replica refuses to start: %s", error)
            raise  # Serve tries again, so restoring the file heals it
        controller = ControllerHandle(controller_deployment)
        self._dispatcher = Dispatcher(controller.topology, config, config.recovery_timeout)
        self._dispatcher.open()
        self._dispatcher.spawn(keep_lease(name))
        await self._dispatcher.first_topology(FIRST_TOPOLOGY_SECONDS)  # a replacement gets requests once it listens
        if config.api_server_count > 1:
            share_prefixes(self._dispatcher, controller)
        if proxied:
            self._dispatcher.spawn(keep_guarding_proxies(context.app_name))
        if owner is not None and psutil.pid_exists(owner):
            self._dispatcher.spawn(_delete_after(psutil.Process(owner), context.app_name))
        api = self._api = Api(frontend, self._dispatcher, controller)
        node = ray.get_runtime_context().get_node_id()
        self._dispatcher.spawn(keep_reporting(controller, self._dispatcher, api, node, digest(config, name)))
        self._routes = api.asgi()
        self._listener = Listener(self._routes, bind(config.host, config.port, shared=True)) if listen else None
        gc.freeze()  # or each full collection walks all that was imported, and every stream waits
        # KubeRay retires the old cluster once the new application runs, so it must not run before the model does.
        while owner is None and self._dispatcher.topology.state != "serving":
            await asyncio.sleep(0.1)
        await asyncio.to_thread(pins.confirm, config, pin)  # a failed start gives its pin up

    def __serve_build_asgi_app__(self) -> Any:
        return through_proxy(self._routes)

    async def __del__(self) -> None:
        if hasattr(self, "_listener"):
            await self._dispatcher.close()
            if self._listener:
                await self._listener.close()
            if self._api.tracer:
                await asyncio.to_thread(self._api.tracer.close)


async def _delete_after(owner: psutil.Process, application: str) -> None:
    """Serve's applications outlive their driver, and one that `moray serve` started should not."""
    with suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(1)
    await asyncio.to_thread(serve.delete, application, _blocking=False)


def _ingress_environment(config: ServeConfig) -> dict[str, Any]:
    """The job's, and more. Ray keeps an actor's output in a file, which the access log would grow without end."""
    job = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    variables = {name: os.environ.get(name, default) for name, default in LOG_ROTATION.items()}
    if config.otlp_traces_endpoint:
        variables |= {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    return job | {"env_vars": variables | job.get("env_vars", {})}


def _health_check_seconds(config: ServeConfig) -> float:
    """Serve replaces a replica that has missed three checks in a row."""
    shortest, longest = FROZEN_SECONDS
    return min(max(config.step_timeout, shortest), longest) / 3


def application(
    config: ServeConfig,
    *,
    listen: bool,
    home: Home | None = None,
    make_controller: MakeController | None = None,
    name: str | None = None,
) -> Any:
    """With `listen`, the replicas take requests on the config's port as well as from Serve's proxy.

    Ray keeps the deployment's state and its ranks under `name`, which no other deployment may have had.
    """
    if config.chat_template is not None:  # the file is here, and the replicas may be elsewhere
        config = config.model_copy(update={"chat_template": read_template(config.chat_template)})
    name = name or secrets.token_hex(8)
    if make_controller is None:
        checked = home is not None and config.ray_address is None  # `moray serve` has checked the checkpoint
        make_controller = partial(Controller, name=name, checked=checked)
    placement = {"label_selector": {"ray.io/node-id": home.node}} if home else {}
    options: dict[str, Any] = {**OPTIONS, "health_check_timeout_s": _health_check_seconds(config)}
    # Long polls are always open on the controller, so there is no point in waiting for its calls to end.
    controller = serve.deployment(ControllerReplica, name=CONTROLLER_DEPLOYMENT, **options).options(
        ray_actor_options={"num_cpus": 0, **placement}, graceful_shutdown_timeout_s=2
    )
    ingress = serve.deployment(serve.ingress()(Ingress), name=INGRESS_DEPLOYMENT, **options).options(
        num_replicas=config.api_server_count,
        max_queued_requests=PROXY_QUEUE,
        ray_actor_options={"num_cpus": 0, "runtime_env": _ingress_environment(config), **placement},
    )
    owner = home.pid if home else None
    return ingress.bind(config, name, controller.bind(config, name, make_controller, home is not None), listen, owner)
