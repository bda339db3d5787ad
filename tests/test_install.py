"""Installed outside the checkout, Moray serves. The dependencies are borrowed from the tests' own environment.

A server takes long to start, so each of these two is also used to check one way of ending.
"""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.api.stage import Client
from tests.checkpoints import assert_greedy_matches, oracle
from tests.deploy.streams import assert_drains
from tests.server import alive, serve, wait_until

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(autouse=True)
def without_pythonpath(monkeypatch):
    """A checkout on it would hide what was installed."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh git repository."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("src", "actors", "kernels", "csrc"):
        shutil.copytree(ROOT / name, copy / name, True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *command, cwd=copy)
    return copy


@contextmanager
def installed_and_serving(source, repository, model, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, requirement = tmp_path / "venv/bin/python", f"git+{repository.as_uri()}"
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":  # by way of an sdist
        run(python, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
        assert all(name.startswith("moray") for name in zipfile.ZipFile(requirement).namelist())
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, requirement, cwd=tmp_path)

    for folder in ("actors", "kernels", "csrc"):
        for path in (repository / folder).rglob("*.*"):
            assert (site / "moray" / path.relative_to(repository)).is_file()
    ask = "from moray.doctor.versions import outside_the_set; print(*outside_the_set({'ray': '1.0'}, cuda=False))"
    assert run(python, "-c", ask, cwd=tmp_path) == "ray\n"
    found = run(python, "-c", "import moray.actors.rank_actor as m; print(m.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(site)
    with serve(model, "--step-timeout", 600, command=[tmp_path / "venv/bin/moray"], cwd=tmp_path) as server:
        choice = server.complete([1, 2, 3], logprobs=0)
        assert_greedy_matches(oracle(model), [1, 2, 3], choice["token_ids"], choice["logprobs"]["token_logprobs"])
        yield server


def test_a_wheel_serves_and_sigterm_lets_open_streams_finish(repository, tiny, tmp_path):
    with installed_and_serving("wheel", repository, tiny(), tmp_path) as server:
        rank = psutil.Process(server.ranks()[0]["pid"])
        assert_drains(Client(server.url), rank, lambda: server.process.terminate() or server.process)


def test_a_git_url_serves_and_no_process_outlives_a_killed_driver(repository, tiny, tmp_path):
    with installed_and_serving("git", repository, tiny(), tmp_path) as server:
        started = server.descendants()
        server.process.kill()
        wait_until(lambda: not any(map(alive, started)), 20)
