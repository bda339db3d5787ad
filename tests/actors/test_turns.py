"""Groups reserve room one at a time, and none that waits for a node holds up another's replacement."""

import asyncio

import pytest

from moray.actors.group import turns as module
from moray.actors.group.turns import ReservationTurns


@pytest.mark.parametrize("first_is_urgent", [False, True])
def test_a_group_that_waits_for_nodes_gives_way_to_a_replacement_and_to_nothing_else(monkeypatch, first_is_urgent):
    monkeypatch.setattr(module, "TURN_SECONDS", 0.01)

    async def main():
        turns, node, events = ReservationTurns(), asyncio.Event(), []

        async def wait_for_node():
            events.append("asks")
            try:
                await node.wait()
            except asyncio.CancelledError:
                events.append("gives back")
                raise
            return "room"

        async def find_room(name):
            events.append(name)

        waiting = asyncio.create_task(turns.take(wait_for_node, urgent=first_is_urgent))
        new = asyncio.create_task(turns.take(lambda: find_room("new group"), urgent=False))
        await asyncio.sleep(0.05)
        assert events == ["asks"]
        await turns.take(lambda: find_room("replacement"), urgent=True)
        assert events[:2] == ["asks", "gives back"]
        node.set()
        assert await asyncio.gather(waiting, new) == ["room", None]
        assert events[-1] == "asks"

    asyncio.run(main())
