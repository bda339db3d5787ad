"""A rank's part in a check, in a fresh process that can hang or crash without taking the doctor with it."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from moray.comm.group import Group, PeerLost, find_store
from moray.errors import MorayError

CONTEXT = multiprocessing.get_context("forkserver")
OUTPUT_BYTES = 8192
KILL_SECONDS = 10
ORPHAN_SECONDS = 60  # past the deadline, after which a rank ends itself


@dataclass
class RankState:
    steps: int = 0
    """Ranks take the same steps, so the one with the fewest is the one that the others wait for."""
    doing: str = "starting"
    results: list[Any] = field(default_factory=list)
    done: bool = False
    error: str | None = None
    lost_peer: bool = False
    """Its error only follows from another rank's."""
    frozen: bool = False
    output: str = ""
    """The end of what it printed, with its stack if it did not finish."""


class JobProgress:
    """The rank's side. Its state goes through a file, which stays readable whatever becomes of the process."""

    def __init__(self, path: Path) -> None:
        self.state, self._path = RankState(), path

    def step(self, doing: str) -> None:
        self.state.steps += 1
        self.state.doing = doing
        self.save()

    def add(self, result: Any) -> None:
        self.state.results.append(result)
        self.save()

    def save(self) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(self.state))
        draft.replace(self._path)


Job = Callable[[Group, JobProgress], None]


class Launch(NamedTuple):
    """What the ranks of one run have in common."""

    job: Job
    store: str
    size: int
    shared_cards: bool
    timeout: float


class JobProcess:
    """The side of the process that watches it."""

    def __init__(self, launch: Launch, rank: int, card: int | None, folder: Path) -> None:
        self._state, self._output = folder / f"{rank}.state", folder / f"{rank}.log"
        JobProgress(self._state).save()
        self._output.write_bytes(b"")
        self._process = CONTEXT.Process(target=_main, args=(launch, rank, card, self._state, self._output))
        self._process.start()

    def state(self) -> RankState:
        code = self._process.exitcode
        state: RankState = pickle.loads(self._state.read_bytes())
        if code is None:
            with suppress(psutil.Error):
                state.frozen = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        elif not (state.done or state.error):
            state.error = f"its process ended: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
        return state

    def print_stack(self) -> None:
        if self._process.pid and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGUSR1)

    def kill(self) -> None:
        self._process.kill()

    def last_output(self) -> str:
        """After `kill`. It waits until the process has gone, and so has left its GPU."""
        self._process.join(KILL_SECONDS)
        text = self._output.read_bytes()[-OUTPUT_BYTES:].decode(errors="replace")
        if self._process.is_alive():
            text += f"\nProcess {self._process.pid} is still there {KILL_SECONDS} s after SIGKILL."
        return text


def _main(launch: Launch, rank: int, card: int | None, state: Path, output: Path) -> None:
    log = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    signal.alarm(int(launch.timeout) + ORPHAN_SECONDS)
    watch = threading.Thread(target=_end_with_parent)
    watch.start()
    progress = JobProgress(state)
    try:
        group = _join(launch, rank, card, progress)
        with torch.inference_mode():
            launch.job(group, progress)
        progress.state.done = True
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, MorayError) else f"{type(error).__name__}: "
        progress.state.error = kind + str(error).strip().partition("\n")[0]
        progress.state.lost_peer = isinstance(error, PeerLost)
        progress.save()
        watch.join()  # while the error still holds the job's buffers, which peers may be writing to
    progress.save()
    watch.join()  # it is killed with the rest, so that no peer loses a connection early


def _join(launch: Launch, rank: int, card: int | None, progress: JobProgress) -> Group:
    torch.set_num_threads(1)
    if launch.shared_cards:  # NCCL refuses two ranks on one card of one host
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
    device = torch.device("cpu" if card is None else f"cuda:{card}")
    if card is not None:
        torch.cuda.set_device(device)
    progress.step("joining the group")
    patience = launch.timeout + ORPHAN_SECONDS  # a rank that gave up on a hung peer would look like the culprit
    return Group(find_store(launch.store, patience), rank, launch.size, device, patience)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
