"""Every Triton kernel compiles for Hopper and Blackwell, as Moray launches it."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
SHARED_BYTES = 227 << 10  # a block's limit on both; a kernel over it compiles, and then fails to launch


def entry_kernels():
    """The `@triton.jit` functions that no other one calls."""
    defined, called = set(), set()
    for path in (ROOT / "kernels").rglob("*.py"):
        module = ".".join(("moray", *path.relative_to(ROOT).with_suffix("").parts))
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(mark) for mark in node.decorator_list):
                defined.add(f"{module}.{node.name}")
                names = {ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}
                called |= {imported.get(name, f"{module}.{name}") for name in names}
    return defined - called


@pytest.mark.parametrize("capability", [90, 100])
def test_every_kernel_compiles(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.cross_compile", str(capability)]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    builds = [json.loads(line) for line in lines]
    print(f"{len(builds)} builds of {len(entry_kernels())} kernels for sm_{capability}")
    assert {build["kernel"] for build in builds} == entry_kernels(), "launch each kernel in cross_compile.py"
    for build in builds:
        assert build["arch"] == capability and build["cubin"] and build["shared"] <= SHARED_BYTES, build
