"""Random layers and steps for the gated delta net."""

import numpy as np
import torch

from moray.attention.cache import AttentionMetadata, starts
from moray.attention.shifts import is_short
from moray.attention.state import StateCache, StateMetadata, StateSpec
from moray.kernels.gdn.operands import MOST_PENDING, DeltaWeights
from tests.kernels.devices import DEVICE, DTYPE

TOTAL = MOST_PENDING * (2 * 128 + 1)


def settled(states):
    """The matrices with their pending updates, from slot 1 on."""
    keys, corrections, decays = states.pending[1:, :, :TOTAL].split([MOST_PENDING * 128] * 2 + [MOST_PENDING], 2)
    total, count = states.pending[1:, :, TOTAL, None], states.pending[1:, :, TOTAL + 1, None]
    unused = (torch.arange(MOST_PENDING, device=count.device) >= count)[..., None]
    keys, corrections = (part.unflatten(2, (MOST_PENDING, 128)) for part in (keys, corrections))
    faded = corrections * (total - decays).exp()[..., None]
    return states.recurrent[1:] * total.exp()[..., None] + keys.masked_fill(unused, 0).mT @ faded.masked_fill(unused, 0)


def random_layer(key_heads, heads, slots):
    """Some heads forget within a row, and some hardly within the step. The null slot holds NaN."""
    spec = StateSpec(1, key_heads, heads, 128, 128, 4)
    taps, bias, gain = torch.randn(4, spec.channels) / 2, torch.randn(heads), 1 + torch.randn(128) / 4
    weights = DeltaWeights(*(part.to(DEVICE) for part in (taps, -torch.logspace(-3, 1, heads), bias, gain)), 1e-6)
    cache = StateCache(spec, slots, DTYPE, DEVICE)
    conv, recurrent, pending = cache.layers[0]
    pending.fill_(torch.nan)[..., TOTAL : TOTAL + 2] = 0
    recurrent.normal_(std=0.1)
    conv.normal_()
    groups = conv.unflatten(1, (key_heads, -1))
    groups[..., :256] = groups[:, :, :1, :, :256].clone()  # the copies of a query and a key agree
    conv[0], recurrent[0], pending[0] = torch.nan, torch.nan, torch.nan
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
    words = torch.tensor(np.concatenate(lists).ravel(), device=DEVICE)
    return cache.plan(lists, words, short=is_short(metadata)).work
