"""Random layers and steps for the gated delta net."""

import numpy as np
import torch

from moray.attention.cache import AttentionMetadata, starts
from moray.attention.state import StateCache, StateMetadata, StateSpec
from moray.kernels.gdn.operands import DeltaWeights
from tests.kernels.devices import DEVICE, DTYPE


def random_layer(key_heads, heads, slots):
    """Some heads forget within a row, and some hardly within the step. The null slot holds NaN."""
    spec = StateSpec(1, key_heads, heads, 128, 128, 4)
    taps, bias, gain = torch.randn(4, spec.channels) / 2, torch.randn(heads), 1 + torch.randn(128) / 4
    weights = DeltaWeights(*(part.to(DEVICE) for part in (taps, -torch.logspace(-3, 1, heads), bias, gain)), 1e-6)
    cache = StateCache(spec, slots, DTYPE, DEVICE)
    conv, recurrent = cache.layers[0]
    recurrent.normal_(std=0.1)
    conv.normal_()
    groups = conv.unflatten(1, (key_heads, -1))
    groups[..., :256] = groups[:, :, :1, :, :256].clone()  # the copies of a query and a key agree
    conv[0], recurrent[0] = torch.nan, torch.nan
    return spec, weights, cache


def random_rows(spec, rows):
    widths = spec.channels + spec.value_heads * spec.value_dim, 2 * spec.value_heads
    return [torch.randn(rows, width, device=DEVICE).to(DTYPE) for width in widths]


def plan(cache, sequences, snapshots=(), room=0):
    """Each sequence is (rows, source, target), and each snapshot (row, slot)."""
    counts, sources, targets = np.array(sequences, np.int32).T
    metadata = AttentionMetadata(starts(counts)[:-1], counts, counts, counts, counts, room)
    slots = StateMetadata(sources, targets, np.array(snapshots, np.int32).reshape(-1, 2))
    lists = cache.describe(metadata, slots)
    return cache.plan(lists, torch.tensor(np.concatenate(lists).ravel(), device=DEVICE)).work
