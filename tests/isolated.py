"""`python -m tests.isolated MODULE ...`: fetch Granite, then run a module with no network but loopback.

Some of Ray's ports listen on every interface. Where the system grants no network namespace, this says so and goes on.
With MORAY_TEST_JOBS above 1, that many processes share a run of pytest, each in a namespace of its own.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
INSIDE = "MORAY_TEST_ISOLATED"
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def share(command, jobs):
    """The first process prints as it goes, and the others at the end. Gives the first exit code that is not 0."""
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")  # threads that spin would starve the others
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [*command, "-p", "tests.sharing", f"--share={folder}", "-o", "console_output_style=classic"]
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(jobs - 1)]
        processes = [subprocess.Popen(command, stdout=log, stderr=log) for log in [None, *logs]]
        try:
            codes = [process.wait() for process in processes]
        except KeyboardInterrupt:  # they got it too, and have servers to stop
            codes = [process.wait() for process in processes]
        for log in logs:
            log.seek(0)
            shutil.copyfileobj(log, sys.stdout.buffer)
    return next(filter(None, codes), 0)


def main():
    if not os.environ.get(INSIDE):
        from moray.config.engine import EngineConfig
        from moray.errors import MorayError
        from moray.hub import fetch

        try:
            fetch(EngineConfig(model=GRANITE), weights=True)
        except MorayError as error:
            print(f"The tests on Granite's real weights will be skipped: {error}", file=sys.stderr)
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            os.environ.update({INSIDE: "1", "HF_HUB_OFFLINE": "1"})
            command = [*unshare, sys.executable, "-m", "tests.isolated", *sys.argv[1:]]
            if sys.argv[1:2] == ["pytest"] and (jobs := int(os.environ.get("MORAY_TEST_JOBS") or 1)) > 1:
                sys.exit(share(command, jobs))
            os.execvp("unshare", command)
        print("No network namespace is available, so the tests use this machine's network.", file=sys.stderr)
    else:
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])


if __name__ == "__main__":
    main()
