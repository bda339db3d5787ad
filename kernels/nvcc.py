"""Compiles the sources in csrc/ on first use, into a cache that every rank on the machine shares."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Thread

from filelock import FileLock

from moray.errors import MorayError

SOURCES = Path(__file__).parent.parent / "csrc"
FLAGS = ("-std=c++20", "-O3", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC", "-Xptxas=-v")
Build = tuple[str, tuple[str, ...]]
"""A source and its defines."""


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    in_home = shutil.which("nvcc", path=f"{home}/bin") if home else None
    return in_home or shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moray" / "kernels"


def _texts(source: str) -> list[str]:
    """Its own, and those of the headers that it includes."""
    text = (SOURCES / source).read_text()
    texts = [text]
    for header in re.findall(r"#include .([\w/]+\.cuh)", text):
        texts += _texts(header)
    return texts


def build(source: str, defines: tuple[str, ...] = ()) -> Path:
    """The shared library for one source. The compiler's report lies beside it, ending in `.log`."""
    digest = hashlib.sha256(repr((FLAGS, defines, _texts(source))).encode()).hexdigest()[:16]
    library = cache_folder() / f"{Path(source).stem}-{digest}.so"
    if library.exists():
        return library
    if (nvcc := find_nvcc()) is None:
        raise MorayError("Moray compiles its Hopper kernels with nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                partial = library.with_suffix(".part")
                command = [nvcc, *FLAGS, f"-I{SOURCES}", *(f"-D{d}" for d in defines), str(SOURCES / source)]
                done = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, check=False)
                if done.returncode:
                    raise MorayError(f"{nvcc} could not compile {source}:\n{done.stderr[-2000:]}")
                library.with_suffix(".log").write_text(done.stderr)
                partial.rename(library)
    except OSError as error:
        raise MorayError(
            f"cannot build kernels in {library.parent} ({error}). XDG_CACHE_HOME moves that folder."
        ) from error
    return library


def build_ahead(builds: Iterable[Build]) -> None:
    """Starts them side by side, and returns. A later `build` waits for its own, or meets its error again."""

    def attempt(source: str, defines: tuple[str, ...]) -> None:
        with suppress(MorayError):
            build(source, defines)

    for arguments in builds:
        Thread(target=attempt, args=arguments, name="nvcc", daemon=True).start()


@cache
def load(source: str, defines: tuple[str, ...] = ()) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(source, defines)))
