"""The absorbed form of latent attention on Hopper: calls into csrc/mla/absorbed.cu."""

import math
from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.mla import pieces
from moray.kernels.mla.layout import LATENT, WIDTH
from moray.kernels.mla.pieces import ROWS, Ints


class _Call(Structure):
    _fields_ = hopper.fields(
        "q out cache words pages partials weights", "pairs heads workers splits settled", "scale out_scale"
    )


def defines(fp8: bool) -> tuple[str, ...]:
    return (f"FP8_CACHE={int(fp8)}",)


class Absorbed:
    """Causal attention of `heads` queries a row over a cache in the order of `layout`.

    With `deterministic` no sequence is split, so a row's bits depend on its query and its keys alone. Calls share their
    scratch memory, so they must not overlap.
    """

    def __init__(self, heads: int, fp8: bool, device: torch.device, deterministic: bool = False) -> None:
        self._heads, self._device, self._splits = heads, device, not deterministic
        self._cache_dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
        self._workers = hopper.processors(device) // 2 * 2
        rows = 2 * self._workers * ROWS if self._splits else 0
        self._partials = torch.empty(rows, LATENT, dtype=torch.bfloat16, device=device)
        self._weights = torch.empty(rows, dtype=torch.float32, device=device)
        self._attend = hopper.open_library("mla/absorbed.cu", defines(fp8), device).moray_attend
        self._attend.restype, self._attend.argtypes = c_char_p, [c_void_p, c_void_p]

    def words(self, rows: int, sequences: int) -> int:
        """The longest description of a step within these bounds."""
        return pieces.most_words(rows, sequences, self._heads, self._workers)

    def describe(self, rows: Ints, counts: Ints, positions: Ints, bases: Ints, length: int = 0) -> Ints:
        """The words for a step, padded to `length`.

        A sequence has `count` rows of `q` from `row` on, the first at `position`. Its page i is `pages[base + i]`.
        """
        return pieces.describe(rows, counts, positions, bases, self._heads, self._workers, self._splits, length)

    def shifts(self, words: Ints, moves: Ints) -> tuple[Ints, Ints, Ints]:
        return pieces.shifts(words, self._heads, self._workers, moves)

    def __call__(
        self,
        q: Tensor,
        cache: Tensor,
        words: Tensor,
        pages: Tensor,
        scale: float,
        out_scale: float = 1.0,
        settled: bool = False,
    ) -> Tensor:
        """From `[rows, heads, 576]` to `[rows, heads, 512]`. Rows that no sequence has are left unwritten.

        The launch does not depend on what `words` and `pages` hold. `settled` promises that this step writes no page
        but the last of each sequence.
        """
        if q.shape[1:] != (self._heads, WIDTH) or q.dtype != torch.bfloat16 or not q.is_contiguous():
            raise ValueError(f"queries must be contiguous bfloat16 [rows, {self._heads}, {WIDTH}]")
        if cache.dtype != self._cache_dtype or words.data_ptr() % 16:
            raise ValueError(f"the cache must be {self._cache_dtype}, and the words aligned to 16 bytes")
        out = q.new_empty(len(q), self._heads, LATENT)
        if len(q):
            tensors = (q, out, cache, words, pages, self._partials, self._weights)
            sizes = (len(q) * self._heads, self._heads, self._workers, self._splits, settled)
            call = _Call(*(tensor.data_ptr() for tensor in tensors), *sizes, scale * math.log2(math.e), out_scale)
            hopper.check(self._attend(byref(call), hopper.stream(self._device)))
        return out
