"""Downloading, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "a" * 40
FILES = {
    "config.json": b"{}",
    "model.safetensors": b"weights" * 1000,
    "original/model.safetensors": b"a second copy",
    "pytorch_model.bin": b"a pickle",
    "modeling.py": b"code",
}
FETCH = """
import sys
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import fetch
try:
    folder = fetch(EngineConfig(model=sys.argv[1], download_dir=sys.argv[2]), weights=sys.argv[3] == "True")
except MorayError as error:
    sys.exit(str(error))
print(*sorted(path.name for path in folder.iterdir()))
"""


@pytest.fixture
def hub(tmp_path):
    downloads = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = self.path.partition("?")[0], 200
            if "tiny/model" not in path:
                status, body = 404, b"{}"
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in FILES.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in FILES]
                body = json.dumps({"id": "tiny/model", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                name = path.split("/", 5)[-1]
                body = FILES[name]
                if self.command == "GET":
                    downloads[name] += 1
                    time.sleep(0.5)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def fetch(model="tiny/model", weights=True, **env):
        env = os.environ | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")} | env
        command = [sys.executable, "-c", FETCH, model, str(tmp_path / "cache"), str(weights)]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield fetch, downloads
        server.shutdown()


def test_ranks_that_share_a_cache_download_each_needed_file_once(hub):
    fetch, downloads = hub
    assert fetch(weights=False).communicate()[0].split() == ["config.json"]
    for process in [fetch() for _ in range(3)]:
        assert process.communicate()[0].split() == ["config.json", "model.safetensors"]
    assert downloads == {"config.json": 1, "model.safetensors": 1}
    assert fetch(HF_HUB_OFFLINE="1").communicate()[0].split() == ["config.json", "model.safetensors"]


def test_an_unknown_model_is_one_message(hub):
    message = hub[0]("no/such-model").communicate()[1]
    assert message.startswith("no/such-model is not a folder here, and fetching it from the Hub failed: ")
    assert message.count("\n") == 1
