"""Builds csrc/ for the CPU against the hopper.cuh in this folder, where there is no GPU to run it on."""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.kernels.devices import DEVICE, ON_GPU


@cache
def _library(source, defines, device):
    from moray.kernels.nvcc import SOURCES

    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fcf-protection=none", "-shared", "-fPIC"]
        includes = [f"-I{Path(__file__).parent}", f"-I{SOURCES}", *(f"-D{define}" for define in defines)]
        subprocess.run(["g++", *flags, *includes, "-xc++", SOURCES / source, "-o", f"{folder}/a.so"], check=True)
        return ctypes.CDLL(f"{folder}/a.so")


def hopper_or_emulation(monkeypatch):
    from moray.kernels import hopper

    if ON_GPU:
        if not hopper.is_hopper(DEVICE):
            pytest.skip("needs a Hopper GPU")
        return
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("the emulation needs g++ on x86-64")
    monkeypatch.setattr(hopper, "open_library", _library)
    monkeypatch.setattr(hopper, "processors", lambda device: 2)
    monkeypatch.setattr(hopper, "stream", lambda device: 0)
