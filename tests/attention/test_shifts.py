"""A description that the device has shifted has each row attend to all its keys, once each."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moray.attention import hopper, work
from moray.attention.cache import AttentionMetadata, AttentionSpec, starts
from moray.kernels.mla import pieces

WORKERS = 132


def steps():
    """Each with its rows' moves, and a number of accepted drafts for each row."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        counts = rng.integers(1, 5, rng.integers(1, 6), dtype=np.int32)
        positions = rng.integers(0, rng.choice([70, 30_000]), len(counts), dtype=np.int32)
        if rng.random() < 0.3:  # just before the end of a block
            positions[0] = 8192 - rng.integers(1, 9)
        moves = np.minimum(np.arange(31), rng.integers(0, 31, (len(counts), 1))).repeat(counts, 0)
        taken = rng.integers(0, 31, len(counts)).repeat(counts)
        bases = np.zeros((2, len(counts)), np.int32)
        yield AttentionMetadata(starts(counts)[:-1], counts, positions, bases, bases[0], 24), moves, taken


def shifted(words, shifts, taken):
    indices, rows, values = shifts
    words[indices] = values[np.arange(len(rows)), taken[rows]]
    return words


def true_positions(metadata, moves, taken):
    return work.by_row(metadata).positions + moves[np.arange(len(taken)), taken]


@pytest.mark.parametrize("blocks", [False, True])
def test_the_pieces_of_gqa(monkeypatch, blocks):
    monkeypatch.setattr(hopper, "Kernels", lambda *_: SimpleNamespace(processors=WORKERS, tile=192))
    spec = AttentionSpec(16, 2, 64, 1.0, (None, 8192), blocks)
    backend, split = hopper.HopperAttention(spec, torch.zeros(1, 1), 0), 0
    for metadata, moves, taken in steps():
        words = backend.describe(metadata, graph=True)
        words = shifted(words, backend.shifts(metadata, words, moves, graph=True), taken)
        lists = work.entries_of(words, metadata).reshape(2, -1, work.ENTRY_WORDS)
        for entries, window in zip(lists, spec.attention_windows, strict=True):
            for row, position in enumerate(true_positions(metadata, moves, taken)):
                own, first, end = entries[entries[:, 0] == row], window.first(position) // 16, position // 16 + 1
                pages = [page for before, after in own[:, 3:5] for page in range(first + before, end - after)]
                assert sorted(pages) == list(range(first, end)) and (own[:, 1] == position).all()
                assert (own[:, 4] == 0).sum() == 1  # the piece that stores the row's key
                split += len(own) > 1
    assert split


@pytest.mark.parametrize(("heads", "splits"), [(16, True), (128, True), (20, False)])
def test_the_pieces_of_mla(heads, splits):
    for metadata, moves, taken in steps():
        words = pieces.describe(*metadata[:3], metadata.bases[0], heads, WORKERS, splits, 4000)
        words = shifted(words, pieces.shifts(words, heads, WORKERS, moves), taken)
        workers = words[pieces.HEADER_WORDS :][: WORKERS * pieces.WORKER_WORDS].reshape(WORKERS, -1)
        tiles = words[pieces.HEADER_WORDS + WORKERS * (pieces.WORKER_WORDS + pieces.MERGE_WORDS) :].reshape(-1, 4)
        positions, seen = true_positions(metadata, moves, taken), {}
        for *own, first_span, later, end, end_span in workers[workers[:, 1] > 0][:: 1 + words[0]].tolist():
            for index, (pair, pairs, offset, _) in enumerate([own, *tiles[later:end].tolist()]):
                assert offset // heads == positions[pair // heads]
                whole = (offset + pairs - 1) // heads // pieces.SPAN + 1
                spans = range(0 if index else first_span, end_span if later + index == end else whole)
                seen.setdefault((pair, whole), []).extend(spans)
        assert seen and all(sorted(spans) == list(range(whole)) for (_, whole), spans in seen.items())
