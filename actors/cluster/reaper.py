"""A process that clears away a private Ray once its owner closes the pipe to it, by choice or by dying.

Ray's agents outlive a killed driver by a minute, and `ray.shutdown` returns while workers still hold their GPUs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PRIVATE_FOLDER = "MORAY_PRIVATE_FOLDER"
"""Set in the processes of a private Ray, and in no others: a folder that they share."""
IN_MEMORY = "/dev/shm"
"""Ranks meet through that folder, and survivors must be able to when the disk is full."""


@contextmanager
def private_folder() -> Iterator[Path]:
    """Afterwards, neither the folder nor any process whose environment names it is left."""
    folder = tempfile.mkdtemp(prefix="moray-", dir=IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else None)
    reaper = subprocess.Popen([sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        reaper.communicate(b"\n")  # forked children of this process may hold the pipe open too


def _reap(folder: str) -> None:
    ended = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(PRIVATE_FOLDER) == folder:
                process.kill()
                ended.append(process)
    shutil.rmtree(folder, ignore_errors=True)
    for _ in range(100):  # they are not our children, so a zombie counts as gone
        ended = [process for process in psutil.wait_procs(ended, timeout=0.1)[1] if _running(process)]


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    os.read(0, 1)
    _reap(sys.argv[1])
