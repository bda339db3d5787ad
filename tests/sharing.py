"""A pytest plugin by which several processes share one run. `tests.isolated` starts them.

Each collects all the tests, and then takes the next batch that no other has taken. A batch is a file, or all the
users of the `server` fixture, which is stopped after them: even idle, it would take a share of the cores.
"""

import time
from collections import defaultdict
from pathlib import Path

import pytest

SERVER = "on the shared server"
LONG = (
    "tests/faults",
    "tests/deploy",
    SERVER,
    "tests/actors",
    "tests/test_install",
    "tests/moe",
    "tests/kernels",
    "tests/test_llm",
    "tests/api",
    "tests/client",
    "tests/frontend",
)
"""These go first, so that the processes end at nearly the same time."""
SECONDS = pytest.StashKey[dict[str, float]]()


def pytest_addoption(parser):
    parser.addoption("--share", type=Path, help="an empty folder, which all the processes are given")


def batch_of(item):
    return SERVER if "server" in item.fixturenames else item.nodeid.partition("::")[0]


def long_first(batch):
    places = [place for place, prefix in enumerate(LONG) if batch.startswith(prefix)]
    return min(places, default=len(LONG)), batch


def pytest_runtestloop(session):
    if session.testsfailed or session.config.option.collectonly:
        return None  # pytest's own loop reports those
    folder, batches = session.config.option.share, defaultdict(list)
    for item in session.items:
        batches[batch_of(item)].append(item)

    def run(name):
        try:
            (folder / name.replace("/", " ")).touch(exist_ok=False)
        except FileExistsError:  # another process has taken it
            return
        began, items = time.monotonic(), batches[name]
        for item, following in zip(items, [*items[1:], None], strict=True):
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.shouldfail or session.shouldstop:
                raise session.Failed(session.shouldfail or session.shouldstop)
        session.config.stash.setdefault(SECONDS, {})[name] = time.monotonic() - began

    for name in sorted(batches, key=long_first):
        run(name)
    return True


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("longest batches")
    for name, seconds in sorted(config.stash.get(SECONDS, {}).items(), key=lambda batch: -batch[1])[:15]:
        terminalreporter.line(f"{seconds:6.0f} s  {name}")
