"""Sparse attention in plain torch, a row at a time: the CPU's path, and the reference for the GPU's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moray.kernels.mla.twins import LatentOps
from moray.kernels.sparse.operands import KEY_EPS, RowContexts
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

    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor, contexts: RowContexts, top_k: int) -> Tensor:
        """The slots of each row's best tokens, oldest first, as int32 `[rows, top_k]`. Of equals, the older wins.

        A token's score is the sum over the heads of `weights * relu(queries . key)`. A row with fewer tokens takes them
        all, and the rest of its line is undefined.
        """
        chosen = contexts.entries.new_empty(len(queries), top_k)
        with self._threads():
            for row, (base, position, *_) in enumerate(contexts.entries.tolist()):
                tokens = torch.arange(position + 1)
                slots = contexts.pages[base + tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE
                if len(slots) > top_k:
                    products = _gather(keys, slots) @ queries[row].float().clone().T
                    scores = (products.relu() * weights[row].float()).sum(1)
                    slots = slots[scores.argsort(descending=True, stable=True)[:top_k].sort().values]
                chosen[row, : len(slots)] = slots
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
        """`[rows, heads, width]` to `[rows, heads, rank]`. The values are the first `rank` columns of the keys.

        `scales` multiply the scores and the results. Only the rows of `queries` may be strided.
        """
        out = queries.new_empty(*queries.shape[:2], rank)
        with self._threads():
            for row, position in enumerate(contexts.entries[:, 1].tolist()):
                keys = _gather(latents, chosen[row, : position + 1])
                out[row] = ((queries[row].float() * scales[0]) @ keys.T).softmax(1) @ keys[:, :rank] * scales[1]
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
