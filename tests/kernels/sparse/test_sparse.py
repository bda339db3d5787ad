"""The kernels of sparse attention against their twins."""

import pytest
import torch

from moray.attention.cache import FP8
from moray.kernels.mla.twins import LatentOps
from moray.kernels.sparse import operands
from moray.kernels.sparse.operands import Chosen
from moray.kernels.sparse.twins import SparseOps
from moray.quant.rows import InputFormat
from moray.quant.tensor import Format
from tests.kernels import emulation
from tests.kernels.cases import assert_close
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.kernels.sparse.steps import contexts_of, defined, keys_for, moved

fused = pytest.importorskip("moray.kernels.sparse.fused")
hopper = pytest.importorskip("moray.kernels.sparse.hopper")
STEP = [(1, 0), (1, 39), (1, 40), (13, 37), (1, 300), (5, 150)]
"""Each sequence's rows, and its first position."""
TOP_K = 40


class Kernels:
    """One implementation, on operands that are on the CPU."""

    def __init__(self, ops, dtype):
        self.ops, self.dtype = ops, dtype
        self.tolerance = 0.012 if dtype == torch.bfloat16 else 1e-4

    def cache_type(self, fp8):
        return FP8 if fp8 else self.dtype

    def choose(self, *operands):
        return defined(self.ops(False).choose(*moved(DEVICE, *operands)))

    def attend(self, *operands, deterministic=False):
        return self.ops(deterministic).attend(*moved(DEVICE, *operands)).cpu()


@pytest.fixture(params=["triton", "hopper"])
def kernels(request, monkeypatch):
    if request.param == "hopper":
        emulation.hopper_or_emulation(monkeypatch)
        return Kernels(hopper.HopperSparseOps, torch.bfloat16)
    monkeypatch.setattr(fused, "CHOSEN_SPAN", fused.CHOSEN_SPAN if ON_GPU else 128)
    monkeypatch.setattr(fused, "MOST_SHARES", 2)
    return Kernels(fused.FusedSparseOps, DTYPE)


def assert_same_choice(kernels, step, heads, fp8, top_k, kinds, ratio):
    """Small integers make every score exact, and few `kinds` of key make most scores tie."""
    torch.manual_seed(0)
    contexts = contexts_of(step, ratio)
    rows = len(contexts.entries)
    queries = torch.randint(-3, 4, (rows, heads + 1, 128)).to(kernels.dtype)[:, :-1]
    weights = torch.randint(-3, 4, (rows, heads + 3)).to(kernels.dtype)[:, 3:]
    weights[-2], weights[-3] = 0, -weights[-3].abs()
    queries[-4], weights[-4, ::2] = 0, -1  # zeros of both signs
    keys = keys_for(contexts, torch.randint(-3, 4, (kinds, 128)), kernels.cache_type(fp8), ratio)
    operands = queries, weights, keys, contexts, top_k
    assert kernels.choose(*operands) == defined(SparseOps(False).choose(*operands))


@pytest.mark.parametrize(("heads", "fp8", "kinds", "ratio"), [(32, False, 997, 1), (64, True, 7, 4)])
def test_the_choice_is_the_twins_over_several_rounds_and_spans(kernels, monkeypatch, heads, fp8, kinds, ratio):
    monkeypatch.setattr(operands, "MOST_SCORES", 17 * 320 // ratio)
    assert_same_choice(kernels, STEP, heads, fp8, TOP_K // ratio, kinds, ratio)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "fp8", "kinds", "ratio"), [(32, False, 9973, 1), (64, True, 7, 1), (64, False, 9973, 4), (16, True, 2, 1)]
)
def test_and_at_a_real_length(kernels, heads, fp8, kinds, ratio):
    step = [(1, 5), (21, 2043), (1, 140000), (1, 33000), (11, 9000)]
    assert_same_choice(kernels, step, heads, fp8, 2048 // ratio, kinds, ratio)


def test_of_equal_scores_the_oldest_tokens_are_chosen():
    contexts = contexts_of([(1, 99)])
    chosen = SparseOps(False).choose(torch.ones(1, 16, 8), torch.ones(1, 16), torch.ones(7, 16, 8), contexts, 32)
    assert chosen.slots.view(2, 16).tolist() == [list(range(16 * page, 16 * page + 16)) for page in contexts.pages[:2]]


def test_scores_that_are_not_finite_still_give_tokens_of_the_sequence(kernels):
    contexts = contexts_of([(2, 99)])
    keys = keys_for(contexts, torch.randn(50, 128), kernels.dtype)
    weights = torch.tensor([[torch.nan], [torch.inf]], dtype=kernels.dtype).repeat(1, 16)
    for line in kernels.choose(torch.randn(2, 16, 128).to(kernels.dtype), weights, keys, contexts, TOP_K):
        assert len(set(line)) == TOP_K and keys.flatten(0, 1)[line].isfinite().all()


@pytest.mark.parametrize("dtype", [DTYPE, FP8])
def test_keys_are_normalised_rotated_and_stored(dtype):
    torch.manual_seed(0)
    operands = (3 + torch.randn(5, 128)).to(DTYPE), torch.randn(2, 128), torch.randn(5, 2, 32)
    slots, expected = torch.tensor([7, 0, 31, 8, 2], dtype=torch.int32), torch.zeros(32, 128).to(dtype)
    keys = expected.to(DEVICE, copy=True)
    SparseOps(False).store_keys(*operands, slots, expected)
    fused.FusedSparseOps(False).store_keys(*moved(DEVICE, *operands, slots), keys)
    assert_close(keys.cpu().float(), expected.float(), 0.012 if ON_GPU else 1e-4)


def attention_operands(kernels, counts, heads, width, fp8):
    """The rows of the cache that nobody chose hold NaN, and so would the undefined slots. Rows of 512 have sinks."""
    torch.manual_seed(0)
    most, counts = max(counts) + 3, torch.tensor(counts, dtype=torch.int32)
    cache = torch.randn(4 * most, width) * torch.linspace(0.2, 1.5, 4 * most)[:, None]
    cache[::2] = torch.nan
    slots = torch.stack([torch.randperm(2 * most)[:most].sort().values * 2 + 1 for _ in counts]).int()
    slots[torch.arange(most) >= counts[:, None]] = 1 << 30
    queries = torch.randn(len(counts), heads + 1, width).to(kernels.dtype)[:, :-1]
    sinks = 4 * torch.randn(heads) if width == 512 else None
    return queries, cache.to(kernels.cache_type(fp8)), Chosen(slots, counts), 512, (0.1, 0.5), sinks


def assert_attends(kernels, counts, heads, width, fp8, deterministic):
    queries, *others = attention_operands(kernels, counts, heads, width, fp8)
    expected = SparseOps(False).attend(queries.float(), *others)
    out = kernels.attend(queries, *others, deterministic=deterministic)
    assert_close(out.flatten(0, 1), expected.flatten(0, 1), kernels.tolerance)


@pytest.mark.parametrize(
    ("counts", "heads", "width", "fp8", "deterministic"),
    [
        ([1, 300], 5, 576, False, False),
        ([33, 150], 72, 576, True, True),
        ([64, 1, 129], 20, 512, False, True),
        ([290], 4, 512, True, False),
    ],
)
def test_rows_attend_to_their_chosen_keys(kernels, counts, heads, width, fp8, deterministic):
    assert_attends(kernels, counts, heads, width, fp8, deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(64, 576), (128, 576), (8, 576), (64, 512)])
def test_steps_that_fill_the_gpu(kernels, heads, width, fp8):
    ragged = torch.randint(1, 700, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    for counts in ([2048], [2048, 3, 1100] * 7, ragged):
        assert_attends(kernels, counts, heads, width, fp8, deterministic=False)


def test_a_row_has_the_same_bits_in_any_deterministic_step(kernels):
    counts = [70, 130, 5] * (100 if ON_GPU else 1)
    queries, cache, chosen, *others = attention_operands(kernels, counts, 20, 576, False)
    together = kernels.attend(queries, cache, chosen, *others, deterministic=True)
    alone = kernels.attend(queries[-2:-1], cache, Chosen(*(x[-2:-1] for x in chosen)), *others, deterministic=True)
    assert torch.equal(alone, together[-2:-1])


def test_and_the_same_choice_alone_as_in_a_chunk(kernels):
    """The keys differ by little more than the rounding of their scores, so another order of summation would show."""
    if not ON_GPU and kernels.ops is fused.FusedSparseOps:
        pytest.skip("Triton's interpreter multiplies with BLAS, whose order of summation depends on the column")
    torch.manual_seed(0)
    chunk, alone = contexts_of([(7, 393)]), contexts_of([(1, 399)])
    kinds = 1000 * torch.randn(128) * (torch.arange(128) % 2) + 1e-4 * torch.randn(401, 128)
    keys = keys_for(chunk, kinds, kernels.dtype)
    queries, weights = torch.randn(7, 32, 128).to(kernels.dtype), torch.randn(7, 32).to(kernels.dtype)
    in_chunk = kernels.choose(queries, weights, keys, chunk, 200)
    assert kernels.choose(queries[-1:], weights[-1:], keys, alone, 200) == in_chunk[-1:]


@pytest.mark.parametrize("kinds", [1, 997])
def test_hopper_narrows_down_more_scores_than_its_shared_memory_holds(monkeypatch, kinds):
    emulation.hopper_or_emulation(monkeypatch)
    assert_same_choice(Kernels(hopper.HopperSparseOps, torch.bfloat16), [(5, 9000)], 16, False, TOP_K, kinds, 1)


def test_hopper_refuses_what_its_kernels_do_not_take(monkeypatch):
    emulation.hopper_or_emulation(monkeypatch)
    kernels = Kernels(hopper.HopperSparseOps, torch.bfloat16)
    queries, cache, chosen, rank, scales, _ = attention_operands(kernels, [3], 4, 576, False)
    with pytest.raises(ValueError, match="values of 256"):
        kernels.attend(queries, cache, chosen, 256, scales)
    with pytest.raises(ValueError, match="must be bfloat16"):
        kernels.attend(queries.half(), cache, chosen, rank, scales)


@pytest.mark.parametrize(
    ("counts", "heads", "fp8", "to"),
    [
        ([70, 3], 66, False, Format.FP8_GROUP),
        ([70, 3], 4, False, Format.PLAIN),
        ([130], 5, False, Format.FP8_GROUP),
        ([130], 3, True, Format.PLAIN),
        pytest.param([640, 128, 141] * 100, 64, False, Format.FP8_GROUP, marks=pytest.mark.gpu),
        pytest.param([640, 128, 141] * 100, 128, True, Format.PLAIN, marks=pytest.mark.gpu),
    ],
)
def test_hopper_normalises_and_turns_queries_and_turns_results_back(monkeypatch, counts, heads, fp8, to):
    emulation.hopper_or_emulation(monkeypatch)
    kernels = Kernels(hopper.HopperSparseOps, torch.bfloat16)
    queries, cache, chosen, _, _, sinks = attention_operands(kernels, counts, heads, 512, fp8)
    queries *= torch.logspace(-2, 1, heads)[:, None].bfloat16()
    angles = 6 * torch.rand(len(counts), 64)
    rotations = torch.stack([angles.cos(), angles.sin()], 1)[..., 32:]
    normed = queries.float() * (queries.float().square().mean(2, keepdim=True) + 1e-4).rsqrt()
    LatentOps(False).rotate(normed, rotations)
    expected = SparseOps(False).attend(normed, cache, chosen, 512, (0.1, 1.0), sinks)
    LatentOps(False).rotate(expected, rotations * torch.tensor([[1], [-1]]))
    operands = moved(DEVICE, queries, cache, chosen, 0.1, sinks, rotations)
    out = kernels.ops(False).attend_turning(*operands, 1e-4, InputFormat(to))
    out, tolerance = (out, kernels.tolerance) if to is Format.PLAIN else (out.dequantise(), 0.04)
    assert_close(out.cpu().view(-1, 512), expected.flatten(0, 1), tolerance)


def test_the_twins_keep_to_their_operands_device():
    """The benchmark's reference runs them on a GPU."""
    contexts, twins = contexts_of([(2, 99)]), SparseOps(False)
    index = torch.randn(2, 16, 8), torch.randn(2, 16), torch.randn(7, 16, 8), contexts, TOP_K
    queries, cache, expected = torch.randn(2, 4, 8), torch.randn(112, 8), twins.choose(*index)
    with torch.device("meta"):
        chosen = twins.choose(*index)
        out = twins.attend(queries, cache, chosen, 8, (1.0, 1.0))
    assert defined(chosen) == defined(expected)
    assert torch.equal(out, twins.attend(queries, cache, expected, 8, (1.0, 1.0)))
