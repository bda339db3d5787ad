"""Installed outside the checkout, Moray serves. The dependencies are borrowed from the tests' own environment."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.checkpoints import assert_greedy_matches, oracle
from tests.server import serve

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh git repository."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("src", "actors", "kernels", "csrc"):
        shutil.copytree(ROOT / name, copy / name, True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serves(repository, tiny, tmp_path, source):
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
    found = run(python, "-c", "import moray.actors.rank as m; print(m.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(site)
    with serve(tiny(), command=[tmp_path / "venv/bin/moray"], cwd=tmp_path) as server:
        choice = server.complete([1, 2, 3], logprobs=0)
    assert_greedy_matches(oracle(tiny()), [1, 2, 3], choice["token_ids"], choice["logprobs"]["token_logprobs"])
