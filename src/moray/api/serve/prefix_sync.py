"""How ingress replicas tell one another where they sent each prompt, so that any of them finds a cached prefix."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

from moray.actors.waiting import wait_at_most
from moray.client.dispatcher import Dispatcher

Notes = list[tuple[int, list[bytes]]]
"""Ranks, each with the page hashes of a prompt that went there."""
GATHER_SECONDS = 0.02


class PrefixSync:
    """The latest notes, kept beside the controller. Losing some costs only cache hits."""

    def __init__(self) -> None:
        self._posts: deque[tuple[int, str, Notes]] = deque(maxlen=256)
        self._count = 0
        self._news = asyncio.Event()

    async def post(self, client: str, notes: Notes) -> None:
        self._count += 1
        self._posts.append((self._count, client, notes))
        self._news.set()
        self._news = asyncio.Event()

    async def read(self, client: str, seen: int) -> tuple[int, Notes]:
        """A long poll for what the others have posted since post number `seen`."""
        if seen == self._count:
            await wait_at_most(30, self._news)
        fresh = [note for number, by, notes in self._posts if number > seen and by != client for note in notes]
        return self._count, fresh


def subscribe(dispatcher: Dispatcher, prefix_sync: Any) -> None:
    """`prefix_sync` is a handle, with `post.remote` and `read.remote`."""
    unposted: Notes = []

    def announce(rank: int, pages: list[bytes]) -> None:
        if not unposted:
            dispatcher.spawn(post())
        unposted.append((rank, pages))

    async def post() -> None:
        await asyncio.sleep(GATHER_SECONDS)
        notes = unposted.copy()
        unposted.clear()
        with suppress(Exception):  # the controller is restarting, and its ranks' caches are gone with it
            await prefix_sync.post.remote(dispatcher.client, notes)

    async def read() -> None:
        seen = 0
        while True:
            try:
                seen, notes = await prefix_sync.read.remote(dispatcher.client, seen)
            except Exception:
                seen, notes = 0, []
                await asyncio.sleep(1)
            for rank, pages in notes:
                dispatcher.router.remember(rank, pages)

    dispatcher.router.announce = announce
    dispatcher.spawn(read())
