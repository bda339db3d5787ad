"""Attention by Triton kernels: for the GPUs, heads and flags that neither our CUDA kernels nor FlashInfer take."""

from functools import partial

import torch
from torch import Tensor

from moray.attention import work
from moray.attention.cache import FP8, Attention, AttentionMetadata, AttentionSpec, Heads, Ints, write_rows
from moray.attention.shifts import Shifts
from moray.kernels.attention.rotary import rotate_and_store
from moray.kernels.attention.triton import TileShape, Work, attend

SPLIT_UP_TO = 256  # programs, below which each lane gets one of its own to fill the card


class TritonAttention:
    mixes = False

    def __init__(self, spec: AttentionSpec, cache: Tensor, step_pages: int, *, deterministic: bool = False) -> None:
        self.spec, self.cache, self._step_pages = spec, cache, step_pages
        if spec.head_dim > 128:  # a tile's sums must fit in registers
            self._decode_shape = TileShape(pairs=16, span=32, lanes=8, warps=4)
            self._prefill_shape = TileShape(pairs=32, span=32, lanes=1, warps=8)
        else:
            self._decode_shape = TileShape(pairs=16, span=64, lanes=8, warps=4)
            self._prefill_shape = TileShape(pairs=64, span=64, lanes=1, warps=4)
        if deterministic:
            self._decode_shape = self._prefill_shape = self._prefill_shape._replace(lanes=8)

    def warm_up(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compile the kernels for both kinds of step, on the padding page."""
        spec = self.spec
        tile = torch.tensor([[0, 0, 0, 0, 1, 0, 0, 0]], dtype=torch.int32, device=device)  # one pair; see `work.tiles`
        qkv = torch.zeros(1, spec.heads + 2 * spec.kv_heads, spec.head_dim, dtype=dtype, device=device)
        for shape in (self._decode_shape, self._prefill_shape):
            dummy = Work(shape, tile, tile[0], spec.attention_windows[0], shape.lanes > 1)
            attend(qkv, self.cache[0], self._result(qkv), dummy, None, spec.scale, 1.0)

    def graph_words(self) -> int:
        return self._step_pages

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        return work.join([work.tiles(metadata, self.spec.group, self._shape(metadata).pairs)], metadata)

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        return work.position_shifts(work.entries_of(words, metadata), moves)

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> Attention:
        spec, shape = self.spec, self._shape(metadata)
        lists, pages = words.tensor_split([len(words) - len(metadata.pages)])
        tiles = lists.view(len(spec.attention_windows), -1, work.ENTRY_WORDS)
        split = bool(metadata.counts.max() == 1) and tiles.shape[1] * spec.kv_heads <= SPLIT_UP_TO
        parts = [
            Work(shape, mine, pages, attention_window, split)
            for mine, attention_window in zip(tiles, spec.attention_windows, strict=True)
        ]
        return partial(self._attend, parts)

    def _shape(self, metadata: AttentionMetadata) -> TileShape:
        return self._decode_shape if metadata.counts.max() == 1 else self._prefill_shape

    def _result(self, qkv: Tensor) -> Tensor:
        return qkv.new_empty(len(qkv), self.spec.heads, self.spec.latent or self.spec.head_dim)

    def _attend(self, parts: list[Work], layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads) -> Tensor:
        table, index = self.spec.cache_locations[layer]
        slab, out = self.cache[index], self._result(qkv)
        if self.spec.latent:
            fresh = qkv[:, -1:, None]
            write_rows(slab, slot_mapping[table], fresh.float() * (1 / heads.k_scale) if slab.dtype == FP8 else fresh)
        else:
            scales = heads.k_scale, heads.v_scale
            rotate_and_store(qkv, heads.rotations, slot_mapping[table], slab, heads.norms, heads.eps, scales)
            if heads.query_scales is not None:
                qkv[:, : self.spec.heads] *= heads.query_scales.view(-1, 1, 1)
        attend(qkv, slab, out, parts[table], heads.sinks, self.spec.scale * heads.k_scale, heads.v_scale)
        return out
