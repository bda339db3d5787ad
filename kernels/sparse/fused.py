"""Sparse attention on any GPU. `twins` says what each function does. No launch depends on a value on the device."""

import torch
from torch import Tensor

from moray.kernels import operands
from moray.kernels.chain import chained
from moray.kernels.operands import ceil_div
from moray.kernels.sparse import attend, indexer
from moray.kernels.sparse.operands import SPAN, TILE_ROWS, Chosen, RowContexts
from moray.kernels.sparse.twins import SparseOps
from moray.quant.rows import Activations

CHOSEN_SPAN, ATTENDED_SPAN = 4096, 32
SCORED_ROWS, HEAD_BLOCK = 4, 32  # for one program
SCORING_PROGRAMS, MOST_SHARES = 2048, 64
"""A tile's context is shared out among programs until a round has that many."""
PARTS, SPLIT_UP_TO = 4, 128
"""With so few programs, each row's keys are cut into parts to fill the card."""
MERGED_PARTS = 8  # at once


class FusedSparseOps(SparseOps):
    def store_keys(self, raw: Tensor, norm: Tensor, rotations: Tensor, slots: Tensor, keys: Tensor) -> None:
        indexer.store_keys[(len(raw),)](
            raw, norm, rotations, slots, operands.raw(keys), raw.shape[1], rotations.shape[2], num_warps=1,
            **chained(raw.device),
        )  # fmt: skip

    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor, contexts: RowContexts, top_k: int) -> Chosen:
        (_, heads, dim), (entries, pages, _, room), line = queries.shape, contexts, contexts.line(keys)
        chosen, scores = Chosen.empty(contexts, top_k), queries.new_empty(room, dtype=torch.float32)
        for first, count in contexts.rounds(keys):
            shares = min(ceil_div(SCORING_PROGRAMS, count), line // SPAN, MOST_SHARES)
            indexer.score_tokens[count, shares, TILE_ROWS // SCORED_ROWS](
                queries, weights, keys, entries, pages, scores, first, line, queries.stride(0), weights.stride(0),
                keys.stride(0), keys.shape[1], heads, dim, top_k, SCORED_ROWS, num_warps=4, num_stages=3,
            )  # fmt: skip
            indexer.choose_tokens[(count,)](
                scores, entries, pages, *chosen, first, line, keys.shape[1], top_k, CHOSEN_SPAN, num_warps=16
            )
        return chosen

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        chosen: Chosen,
        rank: int,
        scales: tuple[float, float],
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, _ = queries.shape
        parts = self._parts(queries, chosen.slots.shape[1])
        results = queries.new_empty(parts, rows, heads, rank)
        logs = queries.new_empty(parts, rows, heads, dtype=torch.float32) if parts > 1 else None
        self._attend_parts(queries, cache, chosen, scales, sinks, results, logs)
        if logs is None:
            return results[0]
        out = torch.empty_like(results[0])
        merge(results, logs, out)
        return out

    def _parts(self, queries: Tensor, most_keys: int) -> int:
        rows, heads, _ = queries.shape
        return PARTS if rows * ceil_div(heads, HEAD_BLOCK) <= SPLIT_UP_TO and not self.deterministic else 1

    def _attend_parts(
        self,
        queries: Tensor,
        cache: Tensor,
        chosen: Chosen,
        scales: tuple[float, float],
        sinks: Tensor | None,
        results: Tensor,
        logs: Tensor | None,
    ) -> None:
        parts, rows, heads, rank = results.shape
        attend.attend_chosen[rows * ceil_div(heads, HEAD_BLOCK), parts](
            queries, cache, *chosen, sinks, results, logs, chosen.slots.shape[1], *map(float, scales),
            queries.stride(0), heads, rank, queries.shape[2] - rank, HEAD_BLOCK, ATTENDED_SPAN,
            num_warps=8, num_stages=3,
        )  # fmt: skip


def merge(results: Tensor, logs: Tensor, out: Activations, rotations: Tensor | None = None) -> None:
    """With `rotations`, the last columns are also turned back."""
    parts, rows, heads, rank = results.shape
    target, scales = (out, None) if isinstance(out, Tensor) else (operands.raw(out.codes), out.scales)
    turns = (0, 0) if rotations is None else (rotations.shape[2], rotations.stride(1))
    attend.merge_parts[heads, rows](
        results, logs, rotations, target, scales, 0 if scales is None else scales.stride(0), parts, rank, *turns,
        MERGED_PARTS, num_warps=2, **chained(results.device),
    )  # fmt: skip
