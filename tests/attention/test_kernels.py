"""The GPU's back ends against attention's definition: on a GPU, or else emulated and in Triton's interpreter."""

from array import array
from functools import partial

import pytest
import torch

from moray.attention.cache import FP8
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.engine.runner.lags import Lag
from moray.scheduler.sequence import Chunk, Sequence
from tests.attention.steps import SIZES, Model, assert_right, assert_same_bits, run
from tests.kernels import emulation
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.ranks import request

pytest.importorskip("triton")
from moray.attention import hopper
from moray.attention.triton import TritonAttention
from moray.engine.runner.graphs import GraphPool
from moray.kernels.attention import triton as attention

PAGES = 4096 if ON_GPU else 128
gpu = pytest.mark.gpu


def record(step):
    if ON_GPU:
        return GraphPool().capture(step)
    step()  # as a capture does, on nothing but padding
    return step


@pytest.fixture
def on_hopper(monkeypatch):
    emulation.hopper_or_emulation(monkeypatch)
    if not ON_GPU:
        monkeypatch.setattr("moray.kernels.hopper.processors", lambda device: 16)
        monkeypatch.setattr(hopper, "LEAST_TURNS", 1)
    return hopper.HopperAttention


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter makes them by `int(array)`, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture
def fp8_rounding(monkeypatch):
    """Triton's interpreter loses the carry when it rounds up to a power of two."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, mode, original=interpreter._convert_float):
        if target == tl.float8e4nv:
            return torch.tensor(values).to(FP8).view(torch.uint8).numpy()
        return original(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def check(kind, name, requests, budget, dtype=torch.bfloat16, cache_dtype=None, sizes=None, **options):
    model = Model(name, dtype, DEVICE, max(length for _, _, length in requests), sizes)
    backend = kind(model.spec, model.cache(PAGES, cache_dtype), 16 * PAGES, **options)
    results = run(model, backend, requests, budget, record=record)
    tolerance = 0.06 if cache_dtype else 0.02 if dtype == torch.bfloat16 else 1e-5  # in FP8 a tie may round either way
    assert_right(model, requests, results, tolerance, cache_dtype)
    return results


@pytest.mark.parametrize(("name", "length", "cache_dtype"), [("sinks", 340, None), ("blocks", 140, FP8)])
def test_hopper_on_few_rows(on_hopper, name, length, cache_dtype):
    check(on_hopper, name, [(1, 1, 3), (0, length, length + 3), (2, 15, 16)], 200, cache_dtype=cache_dtype)


@pytest.mark.parametrize(("name", "cache_dtype"), [("sinks", None), ("blocks", FP8), ("qwen3.5", None)])
def test_hopper_on_short_steps_whose_rows_see_each_other(on_hopper, name, cache_dtype):
    """The second prompt shares a page that its step fills. The long one ends in a short chunk across a page's end."""
    check(on_hopper, name, [(1, 17, 19), (1, 19, 20), (2, 2, 3)], 40, cache_dtype=cache_dtype)
    check(on_hopper, name, [(0, 36, 38)], 30, cache_dtype=cache_dtype)


def test_hopper_on_split_rows_that_the_device_moves_into_the_next_block(on_hopper, monkeypatch):
    monkeypatch.setattr(hopper, "LEAST_TURNS", 1)
    model = Model("long blocks", torch.bfloat16, DEVICE, 163)
    accepted = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    inputs = Inputs(on_hopper(model.spec, model.cache(16), 64), SingleRank(), None, accepted)
    sequence = Sequence(request([0] * 163))
    sequence.tables, sequence.dropped = [array("i", range(1, 12))], [0]
    model.forward(inputs.stage([Chunk(sequence, 0, 161, False)], 161, graph=False))
    step, expected = record(partial(model.forward, inputs.stage([], 2, graph=True, room=2))), model.expected(0, 163)
    for count in range(4):
        accepted.fill_(count)
        inputs.stage([Chunk(sequence, 158, 160, True)], 2, graph=True, room=2, lags={sequence: Lag(0, 3, 158, [])})
        torch.testing.assert_close(step().float(), expected[158 + count :][:2], atol=0.03, rtol=0.02)


def test_hopper_with_heads_of_256(on_hopper):
    check(on_hopper, "qwen3.5", [(1, 1, 3), (0, 84, 86)], 75)


@pytest.mark.parametrize(("name", "length"), [("sinks", 90), ("latent", 20)])
def test_triton_on_few_rows(name, length, monkeypatch):
    monkeypatch.setattr(attention, "_RUN_TOKENS", 64)
    check(TritonAttention, name, [(0, length, length + 1)], 100, DTYPE)


@pytest.mark.parametrize(("name", "sizes"), SIZES[:2])
def test_hopper_uses_the_scales_of_an_fp8_cache(on_hopper, name, sizes):
    check(on_hopper, name, [(0, 6, 8)], 16, cache_dtype=FP8, sizes=sizes)


@pytest.mark.parametrize(("name", "sizes"), SIZES)
def test_triton_uses_the_scales_of_an_fp8_cache(fp8_rounding, name, sizes):
    check(TritonAttention, name, [(0, 6, 7)], 16, DTYPE, FP8, sizes)


LOADS = {
    "one": ([(0, 1, 40)], 64),
    "long": ([(0, 7000, 7020), (1, 100, 140), (0, 3009, 3040)], 4096),
    "many": ([(index % 50, 1 + 37 * index % 300, 310 + index % 7) for index in range(70)] + [(55, 5000, 5040)], 1000),
}


@gpu
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3", "qwen3.5", "sinks", "blocks"])
def test_hopper(on_hopper, name, cache_dtype, load):
    check(on_hopper, name, *LOADS[load], cache_dtype=cache_dtype)


@gpu
@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5", "blocks", "latent"])
def test_triton(name, cache_dtype):
    for load in ("long", "many"):
        check(TritonAttention, name, *LOADS[load], cache_dtype=cache_dtype)


@pytest.fixture
def flashinfer():
    pytest.importorskip("flashinfer")
    from moray.attention.flashinfer import FlashInferAttention

    return FlashInferAttention


@gpu
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("name", ["latent", "latent-6"])
def test_flashinfer(flashinfer, name, load):
    check(flashinfer, name, *LOADS[load])


@gpu
@pytest.mark.parametrize(
    ("requests", "budget"),
    [
        pytest.param([(0, 8193, 8200)], 8192, id="one-token-over"),
        pytest.param([(0, 3000, 3010), (1, 3000, 3010), (2, 3000, 3010), (0, 9000, 9005)], 8192, id="chunked"),
        pytest.param([(0, 9000, 9005), (1, 9500, 9505)], 18_000, id="three-plans"),
    ],
)
def test_flashinfer_with_the_heads_of_r1(flashinfer, requests, budget):
    check(flashinfer, "r1", requests, budget)
    torch.cuda.empty_cache()


def assert_invariant(kind, name, **options):
    """One prefill; against chunks among other requests, a cached prefix, and decode rows in small and large graphs."""
    (whole,) = check(kind, name, [(0, 2400, 2400)], 2400, deterministic=True, **options)
    crowd = [(1 + index % 50, 1 + 37 * index % 300, 330) for index in range(70)]
    for others, budget in (([], 777), (crowd, 501)):
        requests = [(0, 2290, 2400), (0, 1025, 1060), *others]
        for rows in check(kind, name, requests, budget, deterministic=True, **options)[:2]:
            assert_same_bits(whole, rows)


@gpu
@pytest.mark.parametrize(
    ("name", "cache_dtype"), [("gpt-oss", None), ("qwen3", None), ("qwen3.5", None), ("blocks", FP8)]
)
def test_deterministic_hopper(on_hopper, name, cache_dtype):
    assert_invariant(on_hopper, name, cache_dtype=cache_dtype)


@gpu
@pytest.mark.parametrize(("name", "cache_dtype"), [("gpt-oss", FP8), ("qwen3", None), ("latent", None)])
def test_deterministic_triton(name, cache_dtype):
    assert_invariant(TritonAttention, name, cache_dtype=cache_dtype)
