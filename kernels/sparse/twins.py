"""Sparse attention in plain torch, a row at a time: the CPU's path, and the reference for the GPU's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moray.kernels.mla.twins import LatentOps
from moray.kernels.operands import ceil_div
from moray.kernels.sparse.operands import KEY_EPS, Chosen, RowContexts
from moray.messages.requests import PAGE_SIZE

E4M3 = torch.float8_e4m3fn


class SparseOps:
    """A cache is `[slots, width]`, in the rows' type or in FP8."""

    def __init__(self, deterministic: bool) -> None:
        self.deterministic = deterministic

    def store_keys(self, raw: Tensor, norm: Tensor, rotations: Tensor, slots: Tensor, keys: Tensor) -> None:
        """LayerNorm by float32 `[gain or bias, width]`, and RoPE on the last columns, in neighbouring pairs."""
        centred = raw.float() - raw.float().mean(1, keepdim=True)
        rows = centred * (centred.square().mean(1, keepdim=True) + KEY_EPS).rsqrt() * norm[0] + norm[1]
        LatentOps(self.deterministic).rotate(rows[:, None], rotations)
        if keys.dtype == E4M3:
            keys.view(torch.uint8)[slots] = rows.clamp(-448, 448).to(E4M3).view(torch.uint8)
        else:
            keys[slots] = rows.to(keys.dtype)

    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor, contexts: RowContexts, top_k: int) -> Chosen:
        """The slots of each row's best keys, oldest first. Of equals, the older wins. A row with fewer takes them all.

        A key's score is the sum over the heads of `weights * relu(queries . key)`. `keys` are `[pages, keys of a page,
        width]`. Where a page has fewer keys than tokens, a row sees those whose tokens are all behind it, or itself.
        The first axis of each tensor may be strided.
        """
        chosen, per_page = Chosen.empty(contexts, top_k), keys.shape[1]
        with self._threads():
            for row, (base, position, *_) in enumerate(contexts.entries.tolist()):
                seen = torch.arange((position + 1) * per_page // PAGE_SIZE, device=keys.device)
                pages = contexts.pages[base : base + ceil_div(len(seen), per_page)]
                slots = pages[seen // per_page] * per_page + seen % per_page
                if len(slots) > top_k:
                    products = _gather(keys, pages).flatten(0, 1)[: len(seen)] @ queries[row].float().clone().T
                    scores = (products.relu() * weights[row].float()).sum(1)
                    slots = slots[scores.argsort(descending=True, stable=True)[:top_k].sort().values]
                chosen.slots[row, : len(slots)], chosen.counts[row] = slots, len(slots)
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
        """`[rows, heads, width]` to `[rows, heads, rank]`. The values are the first `rank` columns of the keys.

        `scales` multiply the scores and the results. A head's sink is a float32 logit that joins its softmax and has no
        value. Every row has chosen at least one key. Only the rows of `queries` may be strided.
        """
        out = queries.new_empty(*queries.shape[:2], rank)
        with self._threads():
            for row, count in enumerate(chosen.counts.tolist()):
                keys = _gather(cache, chosen.slots[row, :count])
                scores = (queries[row].float() * scales[0]) @ keys.T
                if sinks is not None:
                    scores = torch.cat([scores, sinks[:, None]], 1)
                out[row] = scores.softmax(1)[:, :count] @ keys[:, :rank] * scales[1]
        return out

    @contextmanager
    def _threads(self) -> Iterator[None]:
        """BLAS picks its order of summation by the number of threads too."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1 if self.deterministic else threads)
            yield
        finally:
            torch.set_num_threads(threads)


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    """torch cannot index FP8."""
    return cache.view(torch.uint8).index_select(0, slots).view(cache.dtype).float()
