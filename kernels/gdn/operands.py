"""What a gated delta net's kernels take: a layer's small weights, its states, and a step as lists of work."""

from typing import NamedTuple

from torch import Tensor

BLOCK_ROWS = 64
ENTRY_WORDS = 4
L2_EPS = 1e-6
MOST_PENDING = 4
GPU_HEAD_DIM, GPU_TAPS = 128, 4
"""What the GPU's kernels are written for. All published models have these."""
NULL_SLOT = 0
"""As a source it stands for a state of zeros, and as a target for no store. Its memory is never used."""


class DeltaWeights(NamedTuple):
    """In float32. The convolution's channels are all query heads, then all key heads, then all value heads."""

    conv: Tensor  # [taps, channels]; the last tap is on the row itself
    rates: Tensor  # [value heads]: -exp(A_log)
    dt_bias: Tensor  # [value heads]
    gain: Tensor  # [value_dim], of the gated norm
    eps: float


class DeltaStates(NamedTuple):
    """One layer's, by slot. All are contiguous."""

    conv: Tensor
    """`[slots, value heads, taps - 1, 2 * key_dim + value_dim]`: the last rows before the convolution, oldest first, in
    the rows' type. Each value head has its own copy of its query and key, so that no two programs share memory."""
    recurrent: Tensor  # float32 [slots, value heads, key_dim, value_dim]
    pending: Tensor
    """float32 `[slots, value heads, pending_words]`: decoded rows that `recurrent` lacks, on a GPU only.

    For `MOST_PENDING` rows: the keys, then the corrections, then the log decay from `recurrent` up to each. Then that
    of the last, and their number. The twin neither reads nor leaves any.
    """


def pending_words(key_dim: int, value_dim: int) -> int:
    """Rounded up to cache lines."""
    return -(-(MOST_PENDING * (key_dim + value_dim + 1) + 2) // 32) * 32


class DeltaWork(NamedTuple):
    """One step, as int32 `[entries, ENTRY_WORDS]` on the device. Each row belongs to one single or to one block.

    In a CUDA graph the lists keep their lengths and addresses, and end in unused entries. A sequence's source may be
    one of its own targets, or the source of other sequences. It is never the target of another.
    """

    singles: Tensor
    """Sequences of one row: the row (-1 if unused), the source slot, the target slot."""
    runs: Tensor
    """The other sequences: the first block, the number of blocks (0 if unused), the source slot, the first row."""
    blocks: Tensor
    """Up to `BLOCK_ROWS` consecutive rows of a run: the first row, their number (0 if unused), the target slot for
    the state after the last of them, and the run. Any block may be short, since a snapshot ends one."""
    stepwise: bool
    """A row's bits may not depend on where steps and blocks are cut. There are then no singles."""
    short: bool = False
    """There are few rows and no singles, and block i is row i."""
