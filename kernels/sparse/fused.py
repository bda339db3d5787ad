"""Sparse attention on a GPU. `twins` says what each function does. No launch depends on a value on the device."""

import math

import torch
from torch import Tensor

from moray.kernels import operands
from moray.kernels.operands import ceil_div
from moray.kernels.sparse import attend, indexer
from moray.kernels.sparse.operands import TILE_ROWS, RowContexts
from moray.kernels.sparse.twins import SparseOps

SCORED_SPAN, CHOSEN_SPAN, ATTENDED_SPAN = 64, 4096, 32
SCORING_PROGRAMS, MOST_SHARES = 2048, 64
"""A tile's context is shared out among programs until a round has that many."""
HEAD_BLOCK = 32
PARTS, SPLIT_UP_TO = 4, 128
"""With so few programs, each row's tokens are cut into parts to fill the card."""


class FusedSparseOps(SparseOps):
    def store_keys(self, raw: Tensor, norm: Tensor, rotations: Tensor, slots: Tensor, keys: Tensor) -> None:
        indexer.store_keys[(len(raw),)](
            raw, norm, rotations, slots, operands.raw(keys), raw.shape[1], rotations.shape[2], num_warps=1
        )

    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor, contexts: RowContexts, top_k: int) -> Tensor:
        (rows, heads, dim), (entries, pages, longest, room) = queries.shape, contexts
        chosen, scores = entries.new_empty(rows, top_k), queries.new_empty(room, dtype=torch.float32)
        at_once = rows if rows * longest <= room else room // longest // TILE_ROWS * TILE_ROWS
        for first in range(0, rows, at_once):
            count = min(at_once, rows - first)
            shares = min(ceil_div(SCORING_PROGRAMS, count), ceil_div(longest, SCORED_SPAN), MOST_SHARES)
            indexer.score_tokens[count, shares](
                queries, weights, keys, entries, pages, scores, first, longest, heads, dim, top_k, SCORED_SPAN,
                num_warps=4, num_stages=3,
            )  # fmt: skip
            indexer.choose_tokens[(count,)](
                scores, entries, pages, chosen, first, longest, top_k, CHOSEN_SPAN, num_warps=16
            )
        return chosen

    def attend(
        self,
        queries: Tensor,
        latents: Tensor,
        chosen: Tensor,
        contexts: RowContexts,
        rank: int,
        scales: tuple[float, float],
    ) -> Tensor:
        rows, heads, width = queries.shape
        programs, out = rows * ceil_div(heads, HEAD_BLOCK), queries.new_empty(rows, heads, rank)
        parts = PARTS if programs <= SPLIT_UP_TO and not self.deterministic else 1
        sums = out
        if parts > 1:
            sums = out.new_empty(rows, heads, parts, rank + attend.EXTRA_WORDS.value, dtype=torch.float32)
        attend.attend_chosen[programs, parts](
            queries, latents, chosen, contexts.entries, sums, scales[0] * math.log2(math.e), float(scales[1]),
            queries.stride(0), heads, rank, width - rank, chosen.shape[1], HEAD_BLOCK, ATTENDED_SPAN, parts,
            num_warps=8, num_stages=3,
        )  # fmt: skip
        if parts > 1:
            attend.merge_parts[(rows * heads,)](sums, out, float(scales[1]), rank, parts)
        return out
