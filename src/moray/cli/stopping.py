"""How `moray serve` ends: in order if it can, and otherwise at once. A private Ray is cleared away either way."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Self

log = logging.getLogger(__name__)

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_SECONDS = 90.0
"""For the ranks and Ray to stop in order, after the drain."""
WATCH_SECONDS = 0.5


class EndingSignals:
    """While this is entered, the first signal ends the server. An impatient second one must not cut that short."""

    def __init__(self, drain_seconds: float) -> None:
        self.in_order = False
        """Whether a signal raises KeyboardInterrupt. Until then it exits, since a half-started Ray cannot stop."""
        self.received: signal.Signals | None = None
        self._drain_seconds = drain_seconds

    def __enter__(self) -> Self:
        self._before = {number: signal.getsignal(number) for number in ENDING_SIGNALS}
        for number, handler in self._before.items():
            if number != signal.SIGHUP or handler is not signal.SIG_IGN:  # nohup
                signal.signal(number, self._end)
        return self

    def __exit__(self, *_: object) -> None:
        if self.received is None:
            for number, handler in self._before.items():
                signal.signal(number, handler)

    def _end(self, number: int, _: object) -> None:
        """It must not log: it may have interrupted a write to the same stream."""
        for other in ENDING_SIGNALS:
            signal.signal(other, signal.SIG_IGN)
        self.received = signal.Signals(number)
        threading.Thread(target=self._see_out, args=[self.received, self.in_order], daemon=True).start()
        if self.in_order:
            raise KeyboardInterrupt

    def _see_out(self, received: signal.Signals, in_order: bool) -> NoReturn:
        log.info("Stopping on %s", received.name)
        if not in_order:
            log.info("Stopped")
            os._exit(0)
        seconds = STOP_SECONDS + (self._drain_seconds if received == signal.SIGTERM else 0)
        time.sleep(seconds)
        _fail(f"The server has not stopped within {seconds:g} s, and ends now.")


@contextmanager
def failing_on(find_fault: Callable[[], str | None], find_risk: Callable[[], str | None]) -> Iterator[None]:
    """Meanwhile a thread looks for a fault that nothing can mend, and ends the process with its message.

    It logs a risk each time that one arises.
    """
    done = threading.Event()

    def watch() -> None:
        risk = None
        while not done.wait(WATCH_SECONDS):
            if fault := find_fault():
                _fail(fault)
            before, risk = risk, find_risk()
            if risk and not before:
                log.warning("No lost rank can be replaced for now. %s", risk)

    thread = threading.Thread(target=watch, name="moray-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _fail(message: str) -> NoReturn:
    log.critical("%s", message)
    os._exit(1)
