"""A step's scratch memory, worked out from the shapes. A real start measures it instead."""

import torch

from moray.attention.backends import HOPPER_MLA
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.attention.mla_plan import PASS_KEYS, ROUND_ROWS
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.setup.preflight import ResolvedConfig
from moray.kernels.compressed.operands import OVERLAPPING
from moray.kernels.moe.tiles import MOST_PAIRS
from moray.kernels.sparse.operands import most_scores
from moray.moe.transports.base import TransportSpec
from moray.moe.transports.wire import Wire
from moray.quant.tensor import FP8

RESIDUAL_ROWS = 4
"""For each token, what outlasts a block: the residual, the norm's result in two formats, and the shared expert's."""
SAMPLING_BYTES = 40
"""For each logit of a full batch, under the costliest filters."""


def step_bytes(resolved: ResolvedConfig, wire: TransportSpec, rows: int, *, experts: bool = True) -> int:
    """With so many rows on each rank."""
    spec, tp_size, itemsize = resolved.spec, resolved.config.tensor_parallel_size, wire.dtype.itemsize
    tokens = rows * tp_size
    gathered = 2 * tokens * spec.hidden if tp_size > 1 else 0  # a block's input and its partial result
    mlp = 3 * rows * max(spec.dense_intermediate_size if spec.dense_layers else 0, spec.shared_intermediate_size)
    dense = (gathered + max(_attention_values(resolved, tokens), _state_values(resolved, tokens), mlp)) * itemsize
    lasting = RESIDUAL_ROWS * rows * spec.hidden * itemsize
    if sparsity := spec.attention.sparsity:  # the chosen tokens, and the scores, at four bytes each
        lasting += 4 * tokens * sparsity.top_k
        dense += 4 * most_scores(tokens, resolved.max_length)
    if isinstance(cache := spec.attention, CompressedCacheSpec):  # likewise, or the longest list of rows
        listed = max(cache.most_rows(ratio, resolved.max_length) for ratio in set(cache.ratios))
        dense += 4 * max(tokens * listed, most_scores(tokens, resolved.max_length // OVERLAPPING))
    if spec.streams:
        lasting += spec.streams.count * rows * spec.hidden * itemsize
    return lasting + max(dense, _experts_bytes(resolved, wire, rows) * experts)


def graph_bytes(resolved: ResolvedConfig, wire: TransportSpec, planner: StepPlanner) -> int:
    """The graphs' pool holds the largest one's step. Beside it lie the logits, and the rows that pass to the host."""
    shapes, spec, itemsize = planner.all_shapes(), resolved.spec, wire.dtype.itemsize
    if not shapes:
        return 0
    pool = max(
        step_bytes(resolved, wire, shape.rows, experts=bool(shape.reach)) * (1 + shape.split) for shape in shapes
    )
    passing = 2 * max(shape.rows * (not shape.reach) for shape in shapes) * spec.hidden
    logits = planner.buckets.decode[-1] * planner.tp_size * spec.vocab
    return pool + (passing + logits) * itemsize


def sampling_bytes(resolved: ResolvedConfig) -> int:
    return SAMPLING_BYTES * resolved.config.max_num_seqs * resolved.spec.vocab


def _attention_values(resolved: ResolvedConfig, tokens: int) -> int:
    attention, mla = resolved.attention, resolved.spec.latent
    if mla is None:
        return tokens * (3 * attention.heads + 2 * attention.kv_heads) * attention.head_dim
    own = tokens * (mla.qk_nope_head_dim + mla.qk_rope_head_dim + 2 * mla.v_head_dim)
    absorbed = attention.head_dim + mla.kv_lora_rank
    if resolved.attention_backend != HOPPER_MLA:
        return attention.heads * (own + tokens * absorbed)
    keys = PASS_KEYS if tokens > ROUND_ROWS else 2 * tokens
    expanded = keys * (mla.qk_nope_head_dim + mla.v_head_dim)
    return attention.heads * (own + max(min(tokens, ROUND_ROWS) * absorbed, expanded))


def _state_values(resolved: ResolvedConfig, tokens: int) -> int:
    """A gated delta net's projection, its convolution, and what its chunked kernels hand to each other."""
    state = resolved.state
    return tokens * (2 * state.channels + 6 * state.value_heads * state.value_dim) if state else 0


def _experts_bytes(resolved: ResolvedConfig, wire: TransportSpec, rows: int) -> int:
    """The largest batch of a step of up to so many rows: in, through and out of the experts."""
    experts, ranks, itemsize = resolved.experts, resolved.config.group_size, wire.dtype.itemsize
    inner_bytes = experts.inner * (1 if experts.activations in FP8 else itemsize)
    row_bytes = sum(part.nbytes for part in Wire(wire, torch.device("meta")).empty(1)) + experts.hidden * itemsize
    expert_major = wire.expert_major_rows(ranks) * (row_bytes + inner_bytes)
    if expert_major and rows <= (wire.small_steps or rows):
        return expert_major
    arrived = ranks * min(rows, wire.capacity)
    pairs = min(arrived * wire.top_k, MOST_PAIRS)
    return max(expert_major, arrived * row_bytes + pairs * (inner_bytes + experts.hidden * itemsize))
