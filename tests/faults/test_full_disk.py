"""The disk that Ray writes to fills up under a server."""

import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.checkpoints import random_prompt
from tests.server import MORAY, serve, wait_until

PATIENCE = 240


@pytest.mark.slow
def test_survivors_serve_on_the_disk_is_named_and_room_brings_the_replacement(tiny):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace is available")
    with tempfile.TemporaryDirectory() as disk:
        mount = ("unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=64m none {disk} && exec "$@"', "sh")
        flags = ("-dp", 2, "--deterministic", "--kv-cache-memory-bytes", 1 << 25)
        env = os.environ | {"TMPDIR": disk, "RAY_TMPDIR": disk}
        with serve(tiny(), *flags, command=(*mount, *MORAY), env=env) as server:
            expected = server.complete(random_prompt(9), max_tokens=8)["token_ids"]
            filler = Path(f"/proc/{server.process.pid}/root{disk}/filler")
            with pytest.raises(OSError, match="No space left"):
                filler.write_bytes(bytes(64 << 20))
            wait_until(lambda: "No lost rank can be replaced for now" in server.log.read_text())

            psutil.Process(server.ranks()[0]["pid"]).kill()
            assert server.complete(random_prompt(9), max_tokens=8)["token_ids"] == expected
            wait_until(lambda: "has only 0 MiB free" in str(server.request("/moray/status")["groups"]), PATIENCE)

            filler.unlink()
            wait_until(lambda: [rank["state"] for rank in server.ranks()] == ["serving"] * 2, PATIENCE)
