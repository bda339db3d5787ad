"""What the kernels of compressed attention take, and their twins too."""

from typing import NamedTuple

from torch import Tensor

from moray.kernels.sparse.operands import RowContexts

GPU_HEAD_DIM = 512
OVERLAPPING = 4
"""At this ratio an entry also pools the group of tokens before its own, and an indexer chooses among the entries."""


def pooled_tokens(ratio: int) -> int:
    return 2 * ratio if ratio == OVERLAPPING else ratio


class PagePart(NamedTuple):
    """What one layer keeps of one kind in each page of a KV cache group."""

    table: int
    first: int  # its first row within a page
    values: Tensor  # [pages, items of a page, width], of which the first axis is strided


class CompressedCache(NamedTuple):
    """Of one layer. An entry, and its key for the indexer, lie in the page of its last token."""

    window: PagePart
    inputs: PagePart | None = None
    """The compressors' projections of recent tokens, which are never in FP8."""
    entries: PagePart | None = None
    keys: PagePart | None = None

    @property
    def page_rows(self) -> int:
        return self.window.values.stride(0) // self.window.values.shape[2]


class StepPages(NamedTuple):
    """A row finds page i of KV cache group t at `contexts.pages[bases[owners[row] + t] + i]`."""

    contexts: RowContexts
    owners: Tensor
    bases: Tensor


class Compressor(NamedTuple):
    """All float32. Its projection of a token is values and then gates, each `[earlier or own group, width]`, or only
    `[width]` where groups do not overlap."""

    bias: Tensor  # [ratio, columns of the gates]: by a token's place in its group
    gain: Tensor  # [width]
    frequencies: Tensor  # RoPE turns an entry by the position of its group's first token
