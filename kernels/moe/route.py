"""The router as one Triton kernel: projection, top-k rule, load count and choice of replica."""

from collections.abc import Callable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.hopper import is_hopper
from moray.kernels.moe.hopper import HopperRouter
from moray.kernels.moe.tiles import ROUTER_NARROW_TOKENS, ROUTER_TOKENS
from moray.kernels.operands import RouterState, aligned, ceil_div

RouterKernel = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def make_router(state: RouterState, *, deterministic: bool = False) -> RouterKernel:
    """`route`, except that on Hopper few tokens take a kernel that spreads each over eight multiprocessors.

    That one and each tile of `route` sum in different orders, so a deterministic router keeps to one of them.
    """
    if not (is_hopper(state.weight.device) and HopperRouter.takes(state)):
        return lambda x, rows, ids: route(x, rows, state, ids, one_tile=deterministic)
    few = HopperRouter(state)
    return lambda x, rows, ids: (
        few(x, rows, ids) if deterministic or x.shape[0] <= ROUTER_TOKENS else route(x, rows, state, ids)
    )


def route(
    x: Tensor, rows: Tensor, state: RouterState, ids: Tensor | None = None, *, one_tile: bool = False
) -> tuple[Tensor, Tensor]:
    """The slots and weights of each row of `x`. Rows from `rows` on get -1 and 0."""
    tokens, hidden = x.shape
    experts = len(state.weight)
    slots = torch.empty(tokens, state.top_k, dtype=torch.int32, device=x.device)
    weights = torch.empty(tokens, state.top_k, device=x.device)
    span = max(16, triton.next_power_of_2(experts))
    tile = 64 if tokens > ROUTER_NARROW_TOKENS and span <= 256 and not one_tile else 16
    warps = max(4, span // 16) if tile == 64 else 4  # choosing takes longer than projecting, so it is shared out
    step = max(16, min(256, _stage_bytes(x.device) // (span * x.element_size())))
    _route[(ceil_div(tokens, tile),)](
        aligned(x), rows, *state[:5], state.table, ids, slots, weights, tokens, state.replicas.shape[1], hidden,
        experts, *state[5:-1], span, triton.next_power_of_2(state.top_k), tile, step, num_warps=warps,
        num_stages=4 if tile == 16 else 3,
    )  # fmt: skip
    return slots, weights


@cache
def _stage_bytes(device: torch.device) -> int:
    """Of weights in one stage of the pipeline. On a GPU such as the L40S a block has only 99 KiB of shared memory."""
    roomy = device.type != "cpu" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return 32768 if roomy else 16384


@triton.jit
def _best(keys: tl.tensor, free: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest free key of each row, and the first place that holds it."""
    best = tl.max(tl.where(free, keys, -float("inf")), 1, keep_dims=True)
    return best, tl.min(tl.where(free & (keys == best), index, 1 << 30), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    keys: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A group counts by its best key, or by the sum of its two best."""
    group = expert // SIZE
    merit = tl.zeros_like(keys)
    for each in range(GROUPS):
        first, at = _best(keys, group == each, expert)
        if BY_TWO:
            second, _ = _best(keys, (group == each) & (expert != at), expert)
            merit = tl.where(group == each, first + second, merit)
        else:
            merit = tl.where(group == each, first, merit)
    kept = tl.zeros(keys.shape, tl.int1)
    for _round in range(KEPT):
        _merit, winner = _best(merit, (group < GROUPS) & ~kept, group)
        kept |= group == winner
    return kept


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    """1 + e loses most of a small e, which the series does not."""
    e = tl.exp(-tl.abs(x))
    return tl.sqrt(tl.where(x < 0, 0.0, x) + tl.where(e < 0.02, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e)))


@triton.jit(do_not_specialize=["rows", "tokens", "ranks"], do_not_specialize_on_alignment=["token_ids"])
def _route(
    x: tl.tensor, rows: tl.tensor, weight: tl.tensor, bias: tl.tensor, replicas: tl.tensor, replica_counts: tl.tensor,
    load: tl.tensor, table: tl.tensor, token_ids: tl.tensor, slots: tl.tensor, weights: tl.tensor, tokens: int,
    ranks: int,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RULE: tl.constexpr, RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr,
    SPAN: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    real = token < tl.minimum(tl.load(rows), tokens)
    every = tl.arange(0, SPAN)
    expert = every[None, :]
    logits = tl.zeros([ROWS, SPAN], tl.float32)
    for start in range(0, HIDDEN, STEP):
        col = start + tl.arange(0, STEP)[None, :]
        a = tl.load(x + token * HIDDEN + col, real & (col < HIDDEN), 0.0)
        b = tl.load(weight + every[:, None] * HIDDEN + col, (every[:, None] < EXPERTS) & (col < HIDDEN), 0.0)
        logits = tl.dot(a.to(b.dtype), tl.trans(b), logits, input_precision="ieee")
    shift = 0.0 if bias is None else tl.load(bias + expert, expert < EXPERTS, 0.0)
    if RULE == "grouped":
        keys = tl.sigmoid(logits) + shift
    elif RULE == "sqrt_softplus":
        keys = _sqrt_softplus(logits) + shift
    else:
        logits += shift
        keys = logits
    keys = tl.where(keys == keys, keys, -float("inf"))
    free = tl.broadcast_to(expert < EXPERTS, [ROWS, SPAN])
    everyone = free
    if TOP_GROUPS < GROUPS:
        free &= _in_best_groups(keys, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, RULE == "grouped")

    allowed = free
    choice = tl.arange(0, CHOICES)[None, :]
    ids = tl.zeros([ROWS, CHOICES], tl.int32)
    for each in range(TOP_K):
        if table is None:
            _key, winner = _best(keys, free, expert)
        else:
            winner = tl.load(table + tl.load(token_ids + token, real, 0) * TOP_K + each)
        free &= expert != winner
        ids = tl.where(choice == each, winner, ids)
    if RULE == "sigmoid" or RULE == "grouped":
        scores = tl.sigmoid(logits)
    elif RULE == "sqrt_softplus":
        scores = _sqrt_softplus(logits)
    else:
        scores = tl.exp(logits - tl.max(tl.where(allowed, keys, -float("inf")), 1, keep_dims=True))
    chosen = tl.where(choice < TOP_K, tl.gather(scores, ids, 1), 0.0)
    if RENORMALISE or RULE == "topk_softmax":
        chosen /= tl.sum(chosen, 1, keep_dims=True) + 1e-20
    elif RULE == "softmax_topk":
        chosen /= tl.sum(tl.where(everyone, scores, 0.0), 1, keep_dims=True)

    turn = token.to(tl.int32)
    if load is not None:
        hits = tl.sum((allowed & ~free & real).to(tl.int32), 0)
        earlier = tl.atomic_add(load + every, hits.to(tl.int64), hits > 0, sem="relaxed").to(tl.int32) & 0xFFFFFF
        turn += tl.gather(tl.broadcast_to(earlier[None, :], [ROWS, SPAN]), ids, 1)
    slot = tl.load(replicas + ids * ranks + turn % tl.maximum(tl.load(replica_counts + ids), 1))
    inside = (token < tokens) & (choice < TOP_K)
    tl.store(slots + token * TOP_K + choice, tl.where(real, slot, -1), inside)
    tl.store(weights + token * TOP_K + choice, tl.where(real, chosen * SCALE, 0.0), inside)
