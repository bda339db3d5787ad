"""csrc/ compiles for Hopper, without the quiet slowdowns that the compiler only mentions."""

import re
import shutil

import pytest

from moray.errors import MorayError
from moray.kernels import nvcc
from moray.kernels.mla import absorbed
from moray.kernels.moe import tiles
from moray.kernels.sparse import hopper as sparse
from moray.quant.tensor import Format

VARIANTS = {tiles.choose_variant(weights, activations) for weights in Format for activations in Format} - {None}
VARIANTS |= {tiles.light_variant(variant, 4096) for variant in VARIANTS} - {None}
BUILDS = [
    ("moe/router.cu", ()),
    ("dense/dense.cu", ()),
    ("dense/int4.cu", ()),
    ("dense/tiled.cu", ()),
    ("mla/expanded.cu", ()),
    ("mla/heads.cu", ()),
    ("sampling/refine.cu", ()),
    ("streams/streams.cu", ()),
    *(("mla/absorbed.cu", absorbed.defines(fp8)) for fp8 in (False, True)),
    *(("sparse/attend.cu", sparse.attend_defines(*form)) for form in ((576, False), (512, True, True))),
    *(("sparse/indexer.cu", sparse.indexer_defines(*form)) for form in ((32, False), (64, True))),
    *sorted(("moe/experts.cu", variant.defines) for variant in VARIANTS),
]
needs_nvcc = pytest.mark.skipif(nvcc.find_nvcc() is None, reason="needs nvcc")


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "defines"), BUILDS, ids=lambda part: part if isinstance(part, str) else " ".join(part[:2])
)
def test_no_spills_and_no_serialised_wgmma(source, defines):
    report = nvcc.build(source, defines).with_suffix(".log").read_text()
    assert "serialized" not in report and "ignored" not in report
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 32  # a few, outside the inner loops


@needs_nvcc
def test_a_changed_source_is_built_again_and_a_broken_one_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvcc, "SOURCES", tmp_path)
    (tmp_path / "a.cu").write_text("#include <b.cuh>")
    (tmp_path / "b.cuh").write_text("int a;")
    first = nvcc.build("a.cu")
    made = first.stat().st_mtime_ns
    assert nvcc.build("a.cu").stat().st_mtime_ns == made
    (tmp_path / "b.cuh").write_text("nonsense here")
    with pytest.raises(MorayError, match="nonsense"):
        nvcc.build("a.cu")


def test_builds_that_are_started_ahead_run_side_by_side_and_once(tmp_path, monkeypatch):
    compiler = tmp_path / "bin/nvcc"  # it finishes only once all three have started
    compiler.parent.mkdir()
    compiler.write_text(
        f"#!/bin/sh\necho >> {tmp_path}/calls\nuntil [ $(wc -l < {tmp_path}/calls) -ge 3 ]; do sleep 0.01; done\n"
        'for last; do :; done\ntouch "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nvcc.build_ahead(BUILDS[:3])
    assert all(nvcc.build(*build).exists() for build in BUILDS[:3])
    assert (tmp_path / "calls").read_text() == "\n" * 3


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(MorayError, match="CUDA_HOME"):
        nvcc.build("moe/router.cu")
