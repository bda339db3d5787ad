"""The gated delta net on a GPU. `twins.gated_delta_net` says what it does."""

import torch
from torch import Tensor

from moray.kernels.chain import chained
from moray.kernels.gdn import chunked, decode, short, stepwise
from moray.kernels.gdn.operands import BLOCK_ROWS, GPU_HEAD_DIM, DeltaStates, DeltaWeights, DeltaWork
from moray.kernels.operands import raw
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

SCAN_WIDTH = 64
"""Columns of a state for one program: what one warpgroup multiplies at once."""
SHORT_WIDTH = 8
"""Likewise in a short step, for one warp."""
RUNS_AT_ONCE = 8
SHORT_BLOCKS_AT_ONCE = 8
"""Beside the full blocks that the step's rows could make."""


def gated_delta_net(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, work: DeltaWork, to: InputFormat
) -> Activations:
    rows, heads, channels = len(qkvz), len(weights.rates), weights.conv.shape[1]
    key_heads = (channels // GPU_HEAD_DIM - heads) // 2
    options = {"KEY_HEADS": key_heads, "HEADS": heads, **chained(qkvz.device)}
    out: Activations
    target: tuple[Tensor, Tensor | None, int]
    if to.format is Format.FP8_GROUP:
        out = Fp8Rows.empty(rows, heads * GPU_HEAD_DIM, to.format, qkvz.device)
        target = raw(out.codes), out.scales, out.scales.shape[1]
    else:
        out = qkvz.new_empty(rows, heads * GPU_HEAD_DIM)
        target = out, None, 0
    runs, blocks = (work.runs, len(work.runs)), (work.blocks, len(work.blocks))

    if len(work.singles):
        decode.decode_singles[heads, len(work.singles)](
            qkvz, ba, *weights, *states, work.singles, *target, num_warps=4, **options
        )
    if len(work.runs) and work.stepwise:
        stepwise.walk_runs[heads, len(work.runs)](
            qkvz, ba, *weights, *states, *runs, *blocks, *target, num_warps=8, **options
        )
    elif work.short:
        mixed = qkvz.new_empty(rows, heads, GPU_HEAD_DIM, dtype=torch.float32)
        short.walk_columns[GPU_HEAD_DIM // SHORT_WIDTH, heads, len(work.runs)](
            qkvz, ba, *weights[:3], *states, work.runs, work.blocks, mixed, WIDTH=SHORT_WIDTH, num_warps=1, **options
        )
        short.finish_runs[heads, len(work.runs)](
            qkvz, mixed, weights.gain, weights.eps, states.conv, states.pending, work.runs, work.blocks, *target,
            num_warps=4, **options,
        )  # fmt: skip
    elif len(work.runs):
        qkv, squares = qkvz.new_empty(rows, channels), qkvz.new_empty(rows, heads, 2, BLOCK_ROWS)
        decays = qkvz.new_empty(rows, heads, dtype=torch.float32)
        at_once = min(len(work.blocks), rows // BLOCK_ROWS + SHORT_BLOCKS_AT_ONCE)
        chunked.convolve[channels // GPU_HEAD_DIM, at_once](
            qkvz, weights.conv, states.conv, work.runs, *blocks, qkv, num_warps=8, **options
        )
        chunked.solve[heads, at_once](
            qkv, ba, weights.rates, weights.dt_bias, *blocks, squares, decays, num_warps=4, **options
        )
        runs_at_once = min(len(work.runs), RUNS_AT_ONCE)
        chunked.scan[GPU_HEAD_DIM // SCAN_WIDTH, heads, runs_at_once](
            qkv, squares, decays, states.recurrent, states.pending, *runs, work.blocks,
            WIDTH=SCAN_WIDTH, num_warps=4, num_stages=3, **options,
        )  # fmt: skip
        chunked.keep_rows[heads, runs_at_once](qkvz, states.conv, states.pending, *runs, work.blocks, **options)
        chunked.normalise[heads, at_once](
            qkvz, qkv, weights.gain, weights.eps, *blocks, *target, num_warps=8, **options
        )
    return out
