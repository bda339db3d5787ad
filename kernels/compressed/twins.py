"""Compressed attention's own steps in plain torch: the CPU's path, and the reference for the GPU's.

RoPE turns the last columns of a head, in neighbouring pairs. `rotations` are float32 `[rows, cos or sin, pairs]`.
"""

import torch
from torch import Tensor

from moray.kernels.compressed.operands import CompressedCache, Compressor, PagePart, StepPages, pooled_tokens
from moray.kernels.dense.twins import quantise
from moray.kernels.ops import rms_norm
from moray.kernels.sparse.operands import Chosen
from moray.messages.requests import PAGE_SIZE
from moray.quant.quantise import to_e4m3
from moray.quant.rows import Activations, InputFormat


class CompressedOps:
    def store(
        self, latents: Tensor, gains: tuple[Tensor, Tensor], eps: float, rotations: Tensor, cache: CompressedCache,
        slot_mapping: Tensor, to: InputFormat,
    ) -> Activations:  # fmt: skip
        """Each row has its query latent, which is returned normalised; its key, which joins the window; and more.

        The first columns of that are kept for the compressors.
        """
        query, key, rest = latents.tensor_split([len(gains[0]), sum(map(len, gains))], 1)
        key = _rotated(rms_norm(key.float(), gains[1], eps)[:, None], rotations)[:, 0]
        _write(cache.window, slot_mapping[cache.window.table], key)
        if cache.inputs:
            _write(cache.inputs, slot_mapping[cache.inputs.table], rest[:, : cache.inputs.values.shape[2]])
        return quantise(rms_norm(query, gains[0], eps), to)

    def pool(self, compressors: list[Compressor], inputs: PagePart, step: StepPages) -> Tensor:
        """For each row that ends a group: each compressor's weighted mean of that group, side by side in float32."""
        ratio, widths = len(compressors[0].bias), [len(compressor.gain) for compressor in compressors]
        pooled = compressors[0].gain.new_empty(len(step.owners), sum(widths))
        for row, end in _group_ends(step, ratio):
            tokens = torch.arange(max(end - pooled_tokens(ratio), 0), end, device=pooled.device)
            rest = inputs.values[_pages(step, inputs, row, tokens), tokens % PAGE_SIZE].float()
            for compressor, out in zip(compressors, pooled[row].split(widths), strict=True):
                columns, width = compressor.bias.shape[1], len(out)
                values, gates, rest = rest.tensor_split([columns, 2 * columns], 1)
                values, gates = (
                    torch.cat([both[:-ratio, :width], both[-ratio:, -width:]])
                    for both in (values, gates + compressor.bias[tokens % ratio])
                )
                weights = (gates - gates.amax(0)).exp()
                out.copy_((values * weights).sum(0) / weights.sum(0))
        return pooled

    def store_entries(
        self, pooled: Tensor, compressors: list[Compressor], eps: float, cache: CompressedCache, step: StepPages,
        index_queries: Tensor | None, rotations: Tensor,
    ) -> None:  # fmt: skip
        """Normalise, turn and cache what `pool` gave. The indexer's queries turn in place."""
        ratio, widths = len(compressors[0].bias), [len(compressor.gain) for compressor in compressors]
        if index_queries is not None:
            index_queries.copy_(_rotated(index_queries.float(), rotations))
        for row, end in _group_ends(step, ratio):
            last, angles = torch.tensor([end - 1], device=pooled.device), (end - ratio) * compressors[0].frequencies
            for index, mean in enumerate(pooled[row].split(widths)):
                part, entry = cache.keys if index else cache.entries, rms_norm(mean, compressors[index].gain, eps)
                assert part
                entry = _rotated(entry[None, None], torch.stack([angles.cos(), angles.sin()])[None])[0]
                _write(part, _pages(step, part, row, last) * PAGE_SIZE + last % PAGE_SIZE, entry)

    def turn_queries(self, queries: Tensor, eps: float, rotations: Tensor) -> None:
        """Normalise each head of `[rows, heads, width]`, and turn it, in place."""
        wide = queries.float()
        queries.copy_(_rotated(wide * (wide.square().mean(2, keepdim=True) + eps).rsqrt(), rotations))

    def list_rows(
        self, cache: CompressedCache, step: StepPages, window: int, ratio: int, picked: Chosen | None, out: Chosen
    ) -> None:
        """Each row's window and then its entries, the `picked` ones or else all, as rows of the whole pool."""
        page_rows, device = cache.page_rows, out.slots.device
        for row, position in enumerate(step.contexts.entries[:, 1].tolist()):
            tokens = torch.arange(max(position + 1 - window, 0), position + 1, device=device)
            found = [_pages(step, cache.window, row, tokens) * page_rows + cache.window.first + tokens % PAGE_SIZE]
            if entries := cache.entries:
                per_page = entries.values.shape[1]
                if picked:
                    slots = picked.slots[row, : picked.counts[row]]
                    pages, places = slots // per_page, slots % per_page
                else:
                    lasts = torch.arange((position + 1) // ratio, device=device) * ratio + ratio - 1
                    pages, places = _pages(step, entries, row, lasts), lasts % PAGE_SIZE // ratio
                found.append(pages * page_rows + entries.first + places)
            rows = torch.cat(found)
            out.slots[row, : len(rows)], out.counts[row] = rows, len(rows)

    def turn_back(self, results: Tensor, rotations: Tensor, to: InputFormat) -> Activations:
        """The values are the keys, and so were turned too. `[rows, heads, width]` to `[rows, heads * width]`."""
        cos, sin = rotations.unbind(1)
        return quantise(_rotated(results.float(), torch.stack([cos, -sin], 1)).to(results.dtype).flatten(1), to)


def _group_ends(step: StepPages, ratio: int) -> list[tuple[int, int]]:
    """The rows that end a group, each with the position after it."""
    return [(row, end) for row, end in enumerate((step.contexts.entries[:, 1] + 1).tolist()) if end % ratio == 0]


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    kept, turned = x.tensor_split([-2 * rotations.shape[2]], 2)
    even, odd, (cos, sin) = turned[..., ::2], turned[..., 1::2], rotations[:, :, None].unbind(1)
    return torch.cat([kept, torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3).flatten(2)], 2)


def _pages(step: StepPages, part: PagePart, row: int, tokens: Tensor) -> Tensor:
    return step.contexts.pages[step.bases[step.owners[row] + part.table] + tokens // PAGE_SIZE]


def _write(part: PagePart, slots: Tensor, rows: Tensor) -> None:
    """At the places of these tokens. FP8 saturates."""
    values = part.values
    if values.dtype == torch.float8_e4m3fn:
        values, rows = values.view(torch.uint8), to_e4m3(rows).view(torch.uint8)
    values[slots // PAGE_SIZE, slots % PAGE_SIZE * values.shape[1] // PAGE_SIZE] = rows.to(values.dtype)
