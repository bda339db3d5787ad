"""How ingress replicas tell one another where they sent each prompt, so that any of them finds a cached prefix."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import NamedTuple, NoReturn, Protocol

from moray.actors.waiting import wait_at_most
from moray.client.dispatcher import Dispatcher
from moray.client.rank_selector import SentPrompt

SentPrompts = list[SentPrompt]
BATCH_SECONDS = 0.02
LONG_POLL_SECONDS = 30


class PrefixPost(NamedTuple):
    number: int
    client: str
    prompts: SentPrompts


class PrefixSync:
    """The latest posts, kept beside the controller. Losing some costs only cache hits."""

    def __init__(self) -> None:
        self._posts: deque[PrefixPost] = deque(maxlen=256)
        self._count = 0
        self._posted = asyncio.Event()

    async def post(self, client: str, prompts: SentPrompts) -> None:
        self._count += 1
        self._posts.append(PrefixPost(self._count, client, prompts))
        self._posted.set()
        self._posted = asyncio.Event()

    async def read(self, client: str, seen: int) -> tuple[int, SentPrompts]:
        """A long poll for the latest post's number, and for what the other replicas have posted since number `seen`."""
        if seen == self._count:
            await wait_at_most(LONG_POLL_SECONDS, self._posted)
        prompts = []
        for post in self._posts:
            if post.number > seen and post.client != client:
                prompts += post.prompts
        return self._count, prompts


class PrefixSyncCalls(Protocol):
    """How a replica reaches the PrefixSync."""

    async def post_prefixes(self, client: str, prompts: SentPrompts) -> None: ...

    async def read_prefixes(self, client: str, seen: int) -> tuple[int, SentPrompts]: ...


def share_prefixes(dispatcher: Dispatcher, controller: PrefixSyncCalls) -> None:
    """Post this replica's choices of rank, and learn the others', until the dispatcher closes."""
    dispatcher.spawn(_keep_posting(dispatcher, controller, dispatcher.selector.record_choices()))
    dispatcher.spawn(_keep_reading(dispatcher, controller))


async def _keep_posting(
    dispatcher: Dispatcher, controller: PrefixSyncCalls, choices: asyncio.Queue[SentPrompt]
) -> NoReturn:
    while True:
        batch = [await choices.get()]
        await asyncio.sleep(BATCH_SECONDS)
        while not choices.empty():
            batch.append(choices.get_nowait())
        dispatcher.spawn(_post(controller, dispatcher.client, batch))


async def _post(controller: PrefixSyncCalls, client: str, prompts: SentPrompts) -> None:
    with suppress(Exception):  # the controller is restarting, and its ranks' caches are gone with it
        await controller.post_prefixes(client, prompts)


async def _keep_reading(dispatcher: Dispatcher, controller: PrefixSyncCalls) -> NoReturn:
    seen = 0
    while True:
        try:
            seen, prompts = await controller.read_prefixes(dispatcher.client, seen)
        except Exception:  # the controller is restarting, and will number its posts from the start
            seen, prompts = 0, []
            await asyncio.sleep(1)
        for rank, pages in prompts:
            dispatcher.selector.remember(rank, pages)
