"""Updates that a state has yet to take. `operands.DeltaStates.pending` gives their layout."""

import triton
import triton.language as tl

from moray.kernels.gdn import operands
from moray.kernels.gdn.shared import DIM, NULL_SLOT

MOST = tl.constexpr(operands.MOST_PENDING)
SIZE = tl.constexpr(operands.pending_words(operands.GPU_HEAD_DIM, operands.GPU_HEAD_DIM))
KEYS = tl.constexpr(0)
CORRECTIONS = tl.constexpr(operands.MOST_PENDING * operands.GPU_HEAD_DIM)
DECAYS = tl.constexpr(2 * CORRECTIONS.value)
TOTAL = tl.constexpr(DECAYS.value + operands.MOST_PENDING)
COUNT = tl.constexpr(TOTAL.value + 1)


@triton.jit
def read_pending(
    pending: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a head's updates are, their number, and their total log decay."""
    at, present = pending + (slot.to(tl.int64) * HEADS + head) * SIZE, slot != NULL_SLOT
    return at, tl.load(at + COUNT, present, 0).to(tl.int32), tl.load(at + TOTAL, present, 0)


@triton.jit
def clear_pending(
    pending: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, wanted: tl.tensor = None
) -> None:
    at = pending + (slot.to(tl.int64) * HEADS + head) * SIZE
    tl.store(at + TOTAL, 0.0, wanted)
    tl.store(at + COUNT, 0.0, wanted)


@triton.jit
def load_settled(
    recurrent: tl.tensor, pending: tl.tensor, slot: tl.tensor, head: tl.tensor, line: tl.tensor, column: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Part of a head's state, with its updates. `line`, along the key, broadcasts with `column`."""
    state = tl.load(
        recurrent + (slot.to(tl.int64) * HEADS + head) * DIM * DIM + line * DIM + column, slot != NULL_SLOT, 0
    )
    at, count, total = read_pending(pending, slot, head, HEADS)
    state *= tl.exp(total)
    for index in range(count):
        fading = tl.exp(total - tl.load(at + DECAYS + index))
        key, correction = tl.load(at + KEYS + index * DIM + line), tl.load(at + CORRECTIONS + index * DIM + column)
        state += key * (fading * correction)
    return state
