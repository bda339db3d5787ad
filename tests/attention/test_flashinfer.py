"""FlashInfer's paged attention against the torch back end, which the model tests hold to transformers."""

import numpy as np
import pytest
import torch

from moray.attention.cache import AttentionSpec, Layout, allocate_cache
from moray.attention.reference import TorchAttention
from moray.engine.graphs import GraphPool

pytestmark = pytest.mark.gpu
PAGES = 2048


def fill(cache, lengths, counts):
    """Scattered pages with random rows, and NaN everywhere else."""
    cache.fill_(torch.nan)
    page_starts = np.cumsum([0, *(-(-length // 16) for length in lengths)], dtype=np.int32)
    pages = np.random.default_rng(0).permutation(PAGES)[: page_starts[-1]].astype(np.int32)
    for start, length in zip(page_starts, lengths, strict=False):
        rows = torch.tensor(pages[start + np.arange(length) // 16] * 16 + np.arange(length) % 16, device="cuda")
        flat = cache.flatten(2, 3)
        flat[:, :, rows] = torch.randn_like(flat[:, :, rows])
    return Layout(np.cumsum([0, *counts], dtype=np.int32), page_starts, pages, np.array(lengths, np.int32))


@pytest.fixture(params=[(64, 8, 64, (128, None), True), (32, 4, 128, (None,), False)], ids=["gpt-oss", "qwen3"])
def setup(request):
    from moray.attention.flashinfer import FlashInferAttention

    heads, kv_heads, dim, windows, has_sinks = request.param
    torch.manual_seed(0)
    spec = AttentionSpec(heads, kv_heads, dim, 0.15, windows)
    cache = allocate_cache(spec, PAGES, torch.bfloat16, torch.device("cuda"))
    sinks = 4 + 2 * torch.randn(heads, device="cuda") if has_sinks else None
    return FlashInferAttention(spec, cache, PAGES), TorchAttention(spec, cache), sinks


def queries_for(spec, rows):
    """Strided, as the decoder passes them."""
    return torch.randn(rows, spec.heads + 2 * spec.kv_heads, spec.head_dim, device="cuda").bfloat16()[:, : spec.heads]


def every_layer(attention, queries, sinks):
    return torch.stack([attention(layer, queries, sinks) for layer in range(len(attention.spec.windows))])


def assert_close(actual, expected):
    errors = (actual.float() - expected.float()).flatten(2).norm(dim=2) / expected.float().flatten(2).norm(dim=2)
    assert errors.max() < 0.015, errors


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [([1], [1]), ([300, 17, 1000, 129, 16], [300, 1, 200, 1, 16]), ([5000], [1]), ([5000, 128], [40, 1])],
)
def test_mixed_steps(setup, lengths, counts):
    ours, reference, sinks = setup
    layout, queries = fill(ours.cache, lengths, counts), queries_for(ours.spec, sum(counts))
    for attention in (ours, reference):
        attention.plan(layout, graph=False)
    assert_close(every_layer(ours, queries, sinks), every_layer(reference, queries, sinks))


@pytest.mark.parametrize("rows", [1, 4, 96])
def test_a_graph_captured_on_padding_serves_any_lengths(setup, rows):
    ours, reference, sinks = setup
    queries = queries_for(ours.spec, rows)
    ours.plan(fill(ours.cache, [1] * rows, [1] * rows), graph=True)
    replay = GraphPool().capture(lambda: every_layer(ours, queries, sinks))
    for first in (1, 128, 129, 145, 700, 9000, 2):
        layout = fill(ours.cache, [first, *(1 + 37 * index % 300 for index in range(rows - 1))], [1] * rows)
        for attention in (ours, reference):
            attention.plan(layout, graph=True)
        assert_close(replay(), every_layer(reference, queries, sinks))
