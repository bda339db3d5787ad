"""`python -m tests.isolated MODULE ...`: fetch Granite, then run a module with no network but loopback.

Some of Ray's ports listen on every interface. Where the system grants no network namespace, this says so and goes on.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
INSIDE = "MORAY_TEST_ISOLATED"
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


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
            os.execvp("unshare", [*unshare, sys.executable, "-m", "tests.isolated", *sys.argv[1:]])
        print("No network namespace is available, so the tests use this machine's network.", file=sys.stderr)
    else:
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])


if __name__ == "__main__":
    main()
