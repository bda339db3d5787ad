import asyncio

from moray.actors.rank import mailboxes
from moray.messages.requests import Output
from moray.messages.status import Load, Report


def report(*outputs):
    return Report(list(outputs), Load(1, 0, 0.5))


def test_each_client_gets_its_own_outputs_in_one_batch_and_at_once():
    async def main():
        boxes = mailboxes.Mailboxes()
        boxes.expect("one", ["a", "aborted"])
        boxes.expect("two", ["b"])
        boxes.forget(["aborted"])
        waiting = asyncio.create_task(boxes.poll("two"))
        await asyncio.sleep(0)
        boxes.deliver(report(Output("a", 1), Output("aborted", 2), Output("b", 3)))
        boxes.deliver(report(Output("a", 4, "stop"), Output("a", 5)))
        async with asyncio.timeout(mailboxes.POLL_SECONDS / 2):
            assert await waiting == report(Output("b", 3))
            assert await boxes.poll("one") == report(Output("a", 1), Output("a", 4, "stop"))

    asyncio.run(main())


def test_an_end_is_announced_once_every_client_with_requests_has_heard_what_ran():
    async def main():
        boxes = mailboxes.Mailboxes()
        boxes.expect("one", ["running", "queued"])
        boxes.expect("two", ["also queued"])
        boxes.expect("idle", [])
        announced = asyncio.create_task(boxes.announce_end(["running"]))
        first = await boxes.poll("one")
        await asyncio.sleep(10 * mailboxes.CHECK_SECONDS)
        assert not announced.done()
        second = await boxes.poll("two")
        await announced
        assert [(heard.interrupted, heard.ending) for heard in (first, second)] == [(["running"], True), ((), True)]

    asyncio.run(main())


def test_the_requests_of_a_silent_client_are_dropped_and_it_is_told_if_it_returns(monkeypatch):
    monkeypatch.setattr(mailboxes, "ABANDONED_SECONDS", 0.2)

    async def main():
        boxes = mailboxes.Mailboxes()
        boxes.expect("silent", ["a"])
        await asyncio.sleep(0.25)
        boxes.expect("present", ["b"])
        assert boxes.drop_abandoned() == ["a"]
        boxes.deliver(report(Output("a", 1)))
        assert await boxes.poll("silent") == report()._replace(dropped=["a"])

    asyncio.run(main())
