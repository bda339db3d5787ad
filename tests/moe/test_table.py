"""Facts about a transport live in its entry of the table, and nowhere else."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moray.config.engine import EngineConfig
from moray.doctor.conformance import layouts_to_check
from moray.doctor.timing import timed_wire
from moray.moe import table
from moray.moe.backends import choose
from moray.moe.entries import TransportBackend
from moray.moe.experts.base import ExpertSpec
from tests.hardware import group_on, node

ROOT = Path(__file__).parents[2]
# "local" is also an everyday word, and Ray's name for a new cluster.
NAMES = re.compile(rf"\b({'|'.join(map(re.escape, table.TRANSPORTS))}|DeepEP)\b")
ENTRIES = {name for name, value in vars(table).items() if isinstance(value, TransportBackend)}
MAY_NAME_TRANSPORTS = (
    "src/moray/moe/table.py",
    "src/moray/moe/transports/",
    "src/moray/config/engine.py",  # the flag's choices, which must load without torch
    "src/moray/bench/",  # benchmarks of one transport against another
    "src/moray/cli/bench/",
    "src/moray/doctor/versions.py",  # distributions, one of which has a transport's name
)


def sources():
    for folder in ("src/moray", "actors", "deploy"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = path.relative_to(ROOT).as_posix()
            if not name.startswith(MAY_NAME_TRANSPORTS):
                yield name, ast.parse(path.read_text())


def test_no_code_names_a_transport_or_asks_which_one_it_has():
    found = []
    for name, tree in sources():
        docstrings = {part.value for part in ast.walk(tree) if isinstance(part, ast.Expr)}
        for part in ast.walk(tree):
            if isinstance(part, ast.Constant) and part not in docstrings and NAMES.search(str(part.value)):
                found.append(f"{name}:{part.lineno} names a transport")
            if isinstance(part, ast.Compare) and ENTRIES & set(re.findall(r"\w+(?![\w.])", ast.unparse(part))):
                found.append(f"{name}:{part.lineno} compares with an entry")
    assert found == []


def test_no_template_of_the_chart_names_a_transport():
    templates = list((ROOT / "helm/moray/templates").iterdir())
    assert templates
    assert [path.name for path in templates if NAMES.search(path.read_text())] == []


@pytest.mark.parametrize(("hidden", "chosen"), [(2048, "new"), (4096, table.FIRST_CHOICE.name)])
def test_a_new_entry_is_chosen_sized_and_checked_by_its_fields(hidden, chosen, monkeypatch):
    new = replace(table.TRANSPORTS["alltoall"], name="new", auto_order=1, small_steps=32, max_hidden=2048)
    new = replace(new, deterministic=())
    monkeypatch.setattr("moray.moe.backends.AUTO_TRANSPORTS", [new, *table.AUTO_TRANSPORTS])
    config = EngineConfig(model="m", device="cuda", data_parallel_size=8).settle(8)
    choice, passed_over = choose(config, ExpertSpec(hidden, 768, torch.bfloat16), 8, group_on(node()))
    assert choice.transport.name == chosen
    if chosen == "new":
        assert choice.wire(config, choice.spec, 8, 16).small_steps == timed_wire(new, 8, "cuda", 1).small_steps == 32
        assert len(layouts_to_check(new)) == 1
    else:
        assert passed_over == {"new": "it takes at most 2048 values a token, not 4096"}
