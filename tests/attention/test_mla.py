"""A whole MLA layer on Hopper's back end, against its definition: on a GPU, or else with the kernels emulated."""

import numpy as np
import pytest
import torch

from moray.attention import mla_plan
from moray.attention.cache import FP8, AttentionMetadata, AttentionSpec, LatentLayer, allocate_cache, starts
from moray.attention.mla import HopperMla
from moray.engine.runner.graphs import GraphPool
from moray.kernels.dense.twins import Normed
from moray.kernels.mla.operands import HeadWeights
from moray.kernels.ops import Ops
from moray.models.layers.linear import Linear
from moray.models.mixers.base import MixerInputs
from moray.models.mixers.mla import LatentAttention, latent_ops
from moray.quant.matrix import Matrix
from moray.quant.quantise import quantise
from moray.quant.tensor import Format
from tests.attention.steps import assert_right, assert_same_bits, run
from tests.kernels import emulation
from tests.kernels.devices import DEVICE, ON_GPU

HIDDEN, Q_RANK, BF16 = 256, 128, torch.bfloat16
gpu = pytest.mark.gpu


class Layer:
    """With rows that depend on a sequence's one token and on the position, as `steps.run` wants them."""

    def __init__(self, heads, length, fp8=False, deterministic=False, kv_scale=1.0, dims=(128, 128)):
        torch.manual_seed(0)
        self.spec, self.dims, self.deterministic = (
            AttentionSpec(heads, 1, 576, 0.15, (None,), latent=512),
            dims,
            deterministic,
        )
        ops, (key_dim, value_dim) = Ops.on(DEVICE, deterministic=deterministic), dims
        shapes = (
            (Q_RANK + 576, HIDDEN),
            (heads * (key_dim + 64), Q_RANK),
            (heads * sum(dims), 512),
            (HIDDEN, heads * value_dim),
        )
        weights = [(torch.randn(shape, device=DEVICE) * shape[1] ** -0.5).to(BF16) for shape in shapes]
        matrices = [
            Matrix.of(quantise(weight, Format.FP8_BLOCK)) if fp8 else Matrix.plain(weight) for weight in weights
        ]
        matrices = [matrix.map(torch.Tensor.contiguous) for matrix in matrices]
        self.weights = [matrix.widen(torch.float32) for matrix in matrices]
        a, q_b, kv_b, o = (Linear.of(ops.project, matrix, None, BF16, Format.FP8_GROUP) for matrix in matrices)
        self.norms = tuple((1 + torch.rand(size, device=DEVICE) / 4).to(BF16) for size in (Q_RANK, 512))
        by_head = HeadWeights.of(matrices[2], heads, key_dim, BF16)
        core = LatentLayer(0, latent_ops(ops, DEVICE), kv_b, by_head, kv_scale)
        self.layer = LatentAttention(a, self.norms, q_b, core, o)
        self.x = torch.randn(length + 64, HIDDEN, device=DEVICE).to(BF16)
        angles = torch.rand(length, 32, device=DEVICE) * 6
        self.rotations = torch.stack([angles.cos(), angles.sin()], 1)

    def backend(self, pages, cache_dtype=None):
        cache = allocate_cache(self.spec, pages, cache_dtype or BF16, DEVICE)
        cache.view(torch.uint8).fill_(255)  # NaN, as an earlier request may leave it
        return HopperMla(self.spec, cache, 16 * pages, self.dims, deterministic=self.deterministic)

    def forward(self, staged):
        rows = staged.rows(torch.zeros(1, dtype=torch.int32, device=DEVICE))
        positions = rows.positions % len(self.rotations)
        x, step = (
            self.x[positions + rows.tokens],
            MixerInputs(self.rotations[positions], rows.slot_mapping, staged.attention),
        )
        return self.layer(Normed(x, x), step)[:, None, None]

    def expected(self, token, length, cache_dtype=None, rounded=False):
        """As DeepSeek's paper has it, in float32; or `rounded` to the layer's formats, and to the cache's."""
        (a, q_b, kv_b, o), heads, key_dim = self.weights, self.spec.heads, self.dims[0]
        turns = torch.complex(*self.rotations[:length].unbind(1))[:, None]

        def normed(x, weight):
            return x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * weight

        def turned(x):
            return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2)).contiguous()) * turns).flatten(2)

        def taken(x):
            return quantise(x.to(BF16), self.layer.takes.format).dequantise(torch.float32) if rounded else x.float()

        def cached(x):
            if not (cache_dtype and rounded):
                return x
            scale = self.layer.core.kv_scale
            return (x.to(BF16).float() / scale).clamp(-448, 448).to(FP8).float() * scale  # torch 2.11 does not saturate

        q, latent, k_rot = (taken(self.x[token : token + length]) @ a.T).split([Q_RANK, 512, 64], 1)
        q = (taken(normed(q, self.norms[0])) @ q_b.T).view(length, heads, -1)
        keys, values = (
            (taken(cached(normed(latent, self.norms[1]))) @ kv_b.T).view(length, heads, -1).split(list(self.dims), 2)
        )
        q = torch.cat([q[..., :key_dim], turned(q[..., key_dim:])], 2)
        keys = torch.cat([keys, cached(turned(k_rot[:, None])).expand(-1, heads, -1)], 2)
        parts = (part.transpose(0, 1)[None] for part in (q, keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, scale=self.spec.scale)
        return (taken(attended[0].transpose(0, 1).flatten(1)) @ o.T)[:, None, None]


def record(step):
    if ON_GPU:
        return GraphPool().capture(step)
    step()  # as a capture does, on nothing but padding
    return step


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    emulation.hopper_or_emulation(monkeypatch)


def check(heads, requests, budget, cache_dtype=None, graphs=True, **options):
    """With FP8, the worst row may err half as much again as the worst does when the definition itself is rounded."""
    layer = Layer(heads, max(length for _, _, length in requests), **options)
    backend = layer.backend(4096 if ON_GPU else 64, cache_dtype)
    results = run(layer, backend, requests, budget, record=record if graphs else None)
    tolerance = 0.04
    if options.get("fp8"):
        longest = dict(sorted((token, length) for token, _, length in requests))
        exact, rounded = (
            torch.cat([layer.expected(*sequence, cache_dtype, rounded) for sequence in longest.items()])
            for rounded in (False, True)
        )
        tolerance = 1.5 * ((rounded - exact).norm(dim=3) / exact.norm(dim=3)).max()
    assert_right(layer, requests, results, tolerance)
    return results


@pytest.mark.parametrize(("fp8", "cache_dtype"), [(False, None), (True, FP8)])
def test_both_forms_in_chunks_passes_rounds_and_graphs(monkeypatch, fp8, cache_dtype):
    """The second chunk of the long prompt takes two passes, and the last request starts from a prefix hit."""
    monkeypatch.setattr(mla_plan, "PASS_KEYS", 128)
    monkeypatch.setattr(mla_plan, "ROUND_ROWS", 4)
    monkeypatch.setattr(mla_plan, "savings", lambda counts, _: counts - 8.0)
    requests = [(1, 7, 9), (0, 170, 172), (0, 165, 166), (2, 20, 21)]
    check(1, requests, 100, cache_dtype, fp8=fp8, kv_scale=0.01 if cache_dtype else 1.0)


@pytest.mark.parametrize(("heads", "dims"), [(3, (32, 48)), (5, (192, 256)), pytest.param(20, (192, 256), marks=gpu)])
def test_heads_of_other_sizes_take_the_absorbed_form(heads, dims):
    """GLM-4.7-Flash has 20 of the wider ones, and 5 under TP 4."""
    check(heads, [(0, 30, 32)], 64, dims=dims)


LOADS = {
    "one": ([(0, 1, 40)], 64),
    "long": ([(0, 12000, 12020), (1, 100, 140), (0, 3009, 3040), (0, 12100, 12101)], 4096),
    "many": ([(index % 50, 1 + 37 * index % 300, 310 + index % 7) for index in range(70)] + [(55, 5000, 5040)], 1000),
    "short": ([(index % 50, 5 + index % 13, 19) for index in range(300)], 4000),
}


@gpu
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(("heads", "fp8", "cache_dtype"), [(128, False, None), (128, True, FP8), (16, True, None)])
def test_at_full_size(load, heads, fp8, cache_dtype):
    check(heads, *LOADS[load], cache_dtype, fp8=fp8)


@gpu
@pytest.mark.parametrize("heads", [128, 16])
def test_deterministic_rows_keep_their_bits(heads):
    (alone,) = check(heads, [(0, 1500, 1510)], 2048, graphs=False, fp8=True, deterministic=True)
    crowd = check(heads, [(3, 70, 90), (0, 1300, 1510), (4, 1, 300)], 200, fp8=True, deterministic=True)
    assert_same_bits(alone, crowd[1])


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_of_a_row_and_a_key_is_planned_once_in_bounded_memory(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, rng.choice([3, 40, 900], 12)).astype(np.int32)
    positions = rng.integers(0, rng.choice([1, 100, 3000], 12)).astype(np.int32)
    bases = starts(-(-(counts + positions) // 16))
    metadata = AttentionMetadata(starts(counts)[:-1], counts, positions, bases[None, :-1], np.arange(bases[-1]))

    seen = dict.fromkeys(metadata.rows.tolist(), 0)
    for spans, pages in mla_plan.cut_passes(metadata, 512):
        assert len(pages) <= 32 and len(set(spans.rows)) == len(spans.rows)
        for row, count, position, key_row, keys, first, resumes, final in zip(*spans, strict=True):
            assert (first, resumes, final) == (seen[row], first > 0, first + keys == position + count)
            assert pages[key_row // 16] == bases[metadata.rows.tolist().index(row)] + first // 16
            seen[row] += keys
    assert list(seen.values()) == (positions + counts).tolist()

    rounds = mla_plan.cut_rounds(metadata, 100)
    assert all(len(part.rows) == part.counts.sum() <= 100 for part in rounds)
    found = [
        np.arange(at, at + count) for part in rounds for at, count in zip(part.positions, part.counts, strict=True)
    ]
    wanted = [np.arange(at, at + count) for at, count in zip(positions, counts, strict=True)]
    assert np.concatenate(found).tolist() == np.concatenate(wanted).tolist()
    assert np.concatenate([part.rows for part in rounds]).tolist() == list(range(counts.sum()))


@pytest.mark.parametrize(
    ("count", "position", "expanded", "graph"),
    [
        (1, 0, False, True),
        (6, 100_000, False, True),
        (700, 0, True, True),
        (200, 3000, True, True),
        (2000, 30_000, True, False),
    ],
)
def test_the_form_follows_the_cost_and_a_long_context_leaves_the_graph(count, position, expanded, graph):
    counts, positions = np.array([count], np.int32), np.array([position], np.int32)
    assert (mla_plan.choose_expanded(counts, positions)[0], mla_plan.suits_graph(counts, positions)) == (
        expanded,
        graph,
    )
