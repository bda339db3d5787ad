"""The gated delta net for `--deterministic`: a row at a time, with a head's state in registers."""

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.gdn.pending import clear_pending, load_settled
from moray.kernels.gdn.row import load_recent, load_weights, read_row, store_recent, store_row
from moray.kernels.gdn.shared import DIM, NULL_SLOT, read_entry


@triton.jit(do_not_specialize=["stride", "run_count", "block_count"], do_not_specialize_on_alignment=["runs", "blocks"])
def walk_runs(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, pending: tl.tensor, runs: tl.tensor, run_count: int, blocks: tl.tensor,
    block_count: int, out: tl.tensor, scales: tl.tensor, stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Every row runs the same instructions on an unrounded state, so its bits do not depend on where steps are cut."""
    head = tl.program_id(0)
    first_block, count, source, _ = read_entry(runs, tl.program_id(1), run_count)
    take_turn(CHAINED)
    if count == 0:
        return
    weights = load_weights(taps, rates, dt_bias, gain, head, KEY_HEADS, HEADS)
    line, column = tl.arange(0, DIM)[:, None], tl.arange(0, DIM)[None, :]
    recent = load_recent(conv, source, head, HEADS)
    state = load_settled(recurrent, pending, source, head, line, column, HEADS)
    for block in range(first_block, first_block + count):
        first, rows, target, _ = read_entry(blocks, block, block_count)
        for row in range(first, first + rows):
            inputs, recent = read_row(qkvz, ba, row, head, weights, recent, KEY_HEADS, HEADS)
            query, key, value, gate, beta, g = inputs
            correction = (value - tl.exp(g) * tl.sum(state * key[:, None], 0)) * beta
            state = state * tl.exp(g) + key[:, None] * correction[None, :]
            store_row(
                tl.sum(state * query[:, None], 0), gate, weights, eps, row, head, out, scales, stride, HEADS, CHAINED
            )
        if target != NULL_SLOT:
            store_recent(conv, target, head, recent, HEADS)
            tl.store(recurrent + (target.to(tl.int64) * HEADS + head) * DIM * DIM + line * DIM + column, state)
            clear_pending(pending, target, head, HEADS)
