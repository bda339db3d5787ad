"""Transports that go wrong on rank 1."""

import os
import signal
import time
from pathlib import Path

from moray.moe.transports.naive import Naive

PIDS = "GLOO_TEST_PIDS"  # a name that the ranks inherit


class Recorded(Naive):
    def __init__(self, spec, group):
        super().__init__(spec, group)
        with Path(os.environ[PIDS]).open("a") as pids:
            print(os.getpid(), file=pids)

    def dispatch(self, *arguments):
        if self.group.rank == 1:
            self.go_wrong()
        return super().dispatch(*arguments)

    def go_wrong(self):
        pass


class Hangs(Recorded):
    def go_wrong(self):
        time.sleep(3600)


class Freezes(Recorded):
    def go_wrong(self):
        os.kill(os.getpid(), signal.SIGSTOP)


class Crashes(Recorded):
    def go_wrong(self):
        os.write(2, b"the library's last words\n")
        os.kill(os.getpid(), signal.SIGKILL)


class Raises(Recorded):
    def go_wrong(self):
        raise OSError("no queue pair")


class Wrong(Recorded):
    def combine(self, y, handle):
        receive = super().combine(y, handle)
        return lambda: receive() * (1 + 0.01 * self.group.rank)


class OpensOnce(Recorded):
    opened = False

    def __init__(self, spec, group):
        assert not OpensOnce.opened
        OpensOnce.opened = True
        super().__init__(spec, group)


def lacks_nvfp4(format):
    return "this build has no NVFP4" if format == "nvfp4" else None
