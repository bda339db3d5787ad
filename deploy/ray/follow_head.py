"""On an on-premises worker: stop Ray here once it has stopped on the head.

`ray down` stops only the head. Left alone, a worker holds its GPUs for another minute, and one process stays for good.
"""

import os
import socket
import sys
import time

refusals = 0
while refusals < 3:
    time.sleep(1)
    try:
        socket.create_connection((sys.argv[1], 6379), timeout=5).close()
        refusals = 0
    except ConnectionRefusedError:
        refusals += 1
    except OSError:  # the network may come back
        refusals = 0
os.execvp("ray", ["ray", "stop", "--force"])
