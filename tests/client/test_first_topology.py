"""A new ingress replica learns the deployment's state before it takes requests."""

import asyncio

from moray.client.dispatcher import Dispatcher
from moray.config.engine import EngineConfig
from moray.messages.status import Topology


def test_it_waits_for_a_slow_controller_but_not_for_ever():
    async def main():
        answers = asyncio.Queue()
        dispatcher = Dispatcher(lambda _: answers.get(), EngineConfig(model="none"), 60)
        dispatcher.open()
        await dispatcher.first_topology(0.01)
        assert dispatcher.topology.state == "loading"
        asyncio.get_running_loop().call_later(0.01, answers.put_nowait, Topology(1, "recovering", {}, None))
        await dispatcher.first_topology(600)
        assert dispatcher.topology.state == "recovering"
        async with asyncio.timeout(60):  # an answer that came before the call counts too
            await dispatcher.first_topology(600)
        await dispatcher.close()

    asyncio.run(main())
