"""The kernels of sparse attention against their twins."""

import numpy as np
import pytest
import torch

from moray.attention.cache import FP8, AttentionMetadata, AttentionSpec, Sparsity, allocate_cache, starts
from moray.attention.sparse import SparseAttention
from moray.kernels.sparse import operands
from moray.kernels.sparse.operands import RowContexts
from moray.kernels.sparse.twins import SparseOps
from moray.scheduler.pages import pages_for
from tests.kernels.cases import assert_close
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU

fused = pytest.importorskip("moray.kernels.sparse.fused")
TOLERANCE = 0.012 if ON_GPU else 1e-4
STEP = [(1, 0), (1, 39), (1, 40), (7, 37), (1, 300), (5, 150)]
"""Each sequence's rows, and its first position."""
TOP_K, SLOTS = 40, 1 << (16 if ON_GPU else 10)


def contexts_of(step):
    """On the CPU, and with pages in no order."""
    counts, positions = np.array(step, np.int32).T
    bases = starts(pages_for(counts + positions))
    pages = np.random.default_rng(0).permutation(SLOTS // 16)[: bases[-1]].astype(np.int32)
    metadata = AttentionMetadata(starts(counts)[:-1], counts, positions, bases[None, :-1], pages)
    spec = AttentionSpec(1, 1, 576, 1.0, (None,), latent=512, sparsity=Sparsity(TOP_K, 128), indexers=1)
    backend = SparseAttention(spec, allocate_cache(spec, 1, DTYPE, "cpu"), 0, 1, SparseOps(False))
    entries = torch.from_numpy(backend.describe(metadata, graph=False))[: -len(pages)].view(-1, operands.ROW_WORDS)
    longest = int(max(counts + positions))
    return RowContexts(entries, torch.from_numpy(pages), longest, operands.most_scores(len(entries), longest))


def on_device(*parts):
    def move(part):
        return RowContexts(*on_device(*part[:2]), *part[2:]) if isinstance(part, RowContexts) else part.to(DEVICE)

    return list(map(move, parts))


def cache_for(contexts, rows, dtype):
    """The slots that no sequence has written hold NaN."""
    cache = torch.full((SLOTS, rows.shape[1]), torch.nan)
    for base, position, *_ in contexts.entries.tolist():
        tokens = torch.arange(position + 1)
        slots = contexts.pages[base + tokens // 16] * 16 + tokens % 16
        cache[slots] = rows[slots % len(rows)].float()
    return cache.to(dtype)


def defined(chosen, contexts):
    return [line[: position + 1] for line, position in zip(chosen.tolist(), contexts.entries[:, 1], strict=True)]


def assert_same_choice(step, heads, dtype, top_k, kinds):
    """Small integers make every score exact, and few `kinds` of key make most scores tie."""
    torch.manual_seed(0)
    contexts = contexts_of(step)
    rows = len(contexts.entries)
    queries, weights = (torch.randint(-3, 4, shape).to(DTYPE) for shape in ((rows, heads, 128), (rows, heads)))
    weights[4], weights[5] = 0, -weights[5].abs()
    queries[6], weights[6, ::2] = 0, -1  # zeros of both signs
    operands = queries, weights, cache_for(contexts, torch.randint(-3, 4, (kinds, 128)), dtype), contexts
    chosen = fused.FusedSparseOps(False).choose(*on_device(*operands), top_k)
    assert defined(chosen, contexts) == defined(SparseOps(False).choose(*operands, top_k), contexts)


@pytest.mark.parametrize(("heads", "dtype", "kinds"), [(32, DTYPE, 997), (64, FP8, 7)])
def test_the_choice_is_the_twins_over_several_rounds_and_spans(monkeypatch, heads, dtype, kinds):
    monkeypatch.setattr(operands, "MOST_SCORES", 9 * 301)
    monkeypatch.setattr(fused, "CHOSEN_SPAN", fused.CHOSEN_SPAN if ON_GPU else 128)
    monkeypatch.setattr(fused, "MOST_SHARES", 2)
    assert_same_choice(STEP, heads, dtype, TOP_K, kinds)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dtype", "kinds"), [(32, DTYPE, 9973), (64, FP8, 7)])
def test_and_at_a_real_length(heads, dtype, kinds):
    assert_same_choice([(1, 5), (9, 2043), (1, 33000), (6, 9000)], heads, dtype, 2048, kinds)


def test_of_equal_scores_the_oldest_tokens_are_chosen():
    contexts = contexts_of([(1, 99)])
    chosen = SparseOps(False).choose(torch.ones(1, 16, 8), torch.ones(1, 16), torch.ones(SLOTS, 8), contexts, 32)
    assert chosen.view(2, 16).tolist() == [list(range(16 * page, 16 * page + 16)) for page in contexts.pages[:2]]


def test_scores_that_are_not_finite_still_give_tokens_of_the_sequence():
    contexts = contexts_of([(2, 99)])
    keys = cache_for(contexts, torch.randn(50, 128), DTYPE)
    weights = torch.tensor([[torch.nan], [torch.inf]], dtype=DTYPE).repeat(1, 16)
    operands = on_device(torch.randn(2, 16, 128).to(DTYPE), weights, keys, contexts)
    for line in fused.FusedSparseOps(False).choose(*operands, TOP_K).cpu():
        assert len(line.unique()) == TOP_K and keys[line].isfinite().all()


@pytest.mark.parametrize("dtype", [DTYPE, FP8])
def test_keys_are_normalised_rotated_and_stored(dtype):
    torch.manual_seed(0)
    operands = (3 + torch.randn(5, 128)).to(DTYPE), torch.randn(2, 128), torch.randn(5, 2, 32)
    slots, expected = torch.tensor([7, 0, 31, 8, 2], dtype=torch.int32), torch.zeros(32, 128).to(dtype)
    keys = expected.to(DEVICE, copy=True)
    SparseOps(False).store_keys(*operands, slots, expected)
    fused.FusedSparseOps(False).store_keys(*on_device(*operands, slots), keys)
    assert_close(keys.cpu().float(), expected.float(), TOLERANCE)


@pytest.mark.parametrize(("heads", "dtype", "deterministic"), [(5, DTYPE, False), (40, FP8, True)])
def test_rows_attend_to_their_chosen_tokens(heads, dtype, deterministic):
    torch.manual_seed(0)
    contexts, top_k = contexts_of([(1, 0), (2, 31), (1, 300)]), 150
    index = torch.randn(4, 16, 8), torch.randn(4, 16), torch.randn(SLOTS, 8)
    chosen = SparseOps(False).choose(*index, contexts, top_k)
    latents, qk = cache_for(contexts, torch.randn(997, 576), dtype), torch.randn(4, heads + 1, 576).to(DTYPE)
    expected = SparseOps(False).attend(qk[:, :-1].float(), latents, chosen, contexts, 512, (0.1, 0.5))
    qk, *others = on_device(qk, latents, chosen, contexts)
    out = fused.FusedSparseOps(deterministic).attend(qk[:, :-1], *others, 512, (0.1, 0.5))
    assert_close(out.cpu().flatten(0, 1), expected.flatten(0, 1), TOLERANCE)
