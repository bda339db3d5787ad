"""The ingress replicas' regular word with the controller: metrics go up, and the order to drain comes back."""

import asyncio
import hashlib
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from moray.api.middleware import DrainMiddleware
from moray.client.dispatcher import Dispatcher
from moray.config.serve import ServeConfig
from moray.metrics.requests import RequestMetrics, Tally

REPORT_SECONDS = 0.5
GONE_SECONDS = 15.0


class IngressHeartbeat(NamedTuple):
    client: str
    node: str
    settings: str
    closed: bool
    open_requests: int


def digest(config: ServeConfig) -> str:
    return hashlib.sha256(config.model_dump_json().encode()).hexdigest()


class IngressRegistry:
    """Kept beside the controller."""

    def __init__(self, config: ServeConfig) -> None:
        self.requests = RequestMetrics(config.metrics_prefix, config.model_names[0])
        self._settings, self._timeout = digest(config), config.shutdown_timeout
        self._replicas: dict[str, tuple[IngressHeartbeat, float]] = {}
        self._draining: set[str | None] = set()  # nodes, or None for all

    def report(self, replica: IngressHeartbeat, tallies: dict[int, Tally]) -> bool:
        """Whether the replica is to turn new requests away."""
        self.requests.add(tallies)
        now = time.monotonic()
        self._replicas = {name: entry for name, entry in self._replicas.items() if now - entry[1] < GONE_SECONDS}
        self._replicas[replica.client] = replica, now
        # While Serve rolls out new settings, a replica may still have the tokenizer of another model.
        return self._drains(replica) or replica.settings != self._settings

    async def drain(self, node: str | None) -> int:
        """Close that node's replicas, or all, and give the number of requests that outlast the timeout.

        This waits for every replica that drains, wherever it is, since its requests may run on this node's ranks.
        """
        self._draining.add(node)
        began = time.monotonic()
        while True:
            await asyncio.sleep(REPORT_SECONDS / 5)
            now = time.monotonic()
            present = [replica for replica, seen in self._replicas.values() if now - seen < GONE_SECONDS]
            busy = [r for r in present if self._drains(r) and (r.open_requests or not r.closed)]
            if not busy or now - began >= self._timeout:
                return sum(replica.open_requests for replica in busy)

    def _drains(self, replica: IngressHeartbeat) -> bool:
        return not self._draining.isdisjoint((None, replica.node))


async def keep_reporting(
    controller: Any, dispatcher: Dispatcher, door: DrainMiddleware, node: str, settings: str
) -> NoReturn:
    """`controller` is a handle, with `report.remote`."""
    while True:
        tallies, dispatcher.tallies = dispatcher.tallies, defaultdict(Tally)
        presence = IngressHeartbeat(dispatcher.client, node, settings, door.closed, door.open_requests)
        with suppress(Exception):  # the controller is restarting, and its counters start again from zero
            door.closed = await controller.report.remote(presence, dict(tallies))
        await asyncio.sleep(REPORT_SECONDS)
