"""Steps for the kernels of sparse attention."""

import numpy as np
import torch

from moray.attention.cache import AttentionMetadata, starts
from moray.attention.sparse import row_entries
from moray.kernels.sparse import operands
from moray.kernels.sparse.operands import Chosen, RowContexts
from moray.scheduler.pages import pages_for


def contexts_of(step, ratio=1):
    """Of sequences that each have some rows from some position on. On the CPU, and with pages in no order."""
    counts, positions = np.array(step, np.int32).T
    bases = starts(pages_for(counts + positions))
    pages = np.random.default_rng(0).permutation(bases[-1]).astype(np.int32)
    entries = row_entries(AttentionMetadata(starts(counts)[:-1], counts, positions, bases[None, :-1], pages))
    longest = int(max(counts + positions))
    room = operands.most_scores(len(entries), longest // ratio)
    return RowContexts(torch.from_numpy(entries), torch.from_numpy(pages), longest, room)


def keys_for(contexts, kinds, dtype, ratio=1):
    """Each is one of `kinds`, or NaN where no sequence has written. Their pages are half of a pool's."""
    per_page = 16 // ratio
    pool = torch.full((len(contexts.pages), 2 * per_page, kinds.shape[1]), torch.nan)
    for base, position in dict(contexts.entries[:, :2].tolist()).items():
        seen = torch.arange((position + 1) // ratio)
        pages = contexts.pages[base + seen // per_page]
        pool[pages, seen % per_page] = kinds[(pages * per_page + seen % per_page) % len(kinds)].float()
    return pool.to(dtype)[:, :per_page]


def moved(device, *parts):
    """With their strides."""

    def move(part):
        if isinstance(part, RowContexts | Chosen):
            return part._make(moved(device, *part))
        if isinstance(part, torch.Tensor):
            return torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=device).copy_(part)
        return part

    return list(map(move, parts))


def defined(chosen):
    return [line[:count] for line, count in zip(chosen.slots.tolist(), chosen.counts.tolist(), strict=True)]
