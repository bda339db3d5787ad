"""A wait that is cancelled just as its news arrives must still end, or whoever stops it waits for ever."""

import asyncio

import pytest

from moray.actors.controller import Controller
from moray.api.serve.prefix_sync import PrefixSync
from moray.client.dispatcher import Dispatcher
from moray.config.engine import EngineConfig

TURNS = range(5)  # of the event loop, between the news and the cancellation


async def let_pass(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns", TURNS)
def test_a_dispatcher_closes_while_the_topology_changes(turns):
    async def main():
        config = EngineConfig(model="m", device="cpu")
        controller = Controller(config)
        dispatcher = Dispatcher(controller.topology, config, 1)
        dispatcher.open()
        await let_pass(5)
        await controller.stop()
        await let_pass(turns)
        closed, _ = await asyncio.wait([asyncio.create_task(dispatcher.close())], timeout=2)
        assert closed

    asyncio.run(main())


@pytest.mark.parametrize("turns", TURNS)
def test_a_prefix_sync_reader_is_cancelled_while_another_replica_posts(turns):
    async def main():
        prefix_sync = PrefixSync()
        reader = asyncio.create_task(prefix_sync.read("reader", 0))
        await let_pass(5)
        await prefix_sync.post("writer", [(0, [b"page"])])
        await let_pass(turns)
        was_waiting = reader.cancel()
        await asyncio.wait([reader])
        assert reader.cancelled() == was_waiting

    asyncio.run(main())
