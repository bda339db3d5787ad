"""From hidden states to slots: the router's projection, its top-k rule, and the choice among an expert's copies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.errors import MorayError
from moray.kernels.dense.matmul import invariant_matmul, matmul
from moray.kernels.operands import RouterState
from moray.kernels.pointwise import sigmoid, sqrt_softplus
from moray.moe.batch import Routes


@dataclass(frozen=True)
class RoutingSpec:
    experts: int
    top_k: int
    rule: Literal["softmax_topk", "topk_softmax", "sigmoid", "grouped", "sqrt_softplus"]
    """`grouped` is DeepSeek's: sigmoid scores, chosen within the best groups, with a bias that only steers the choice.

    There a group counts by its two best experts; under `softmax_topk`, as in DeepSeek-V2, by its best one.
    `sqrt_softplus` is DeepSeek-V4's, whose bias also only steers the choice.
    Under the other rules the bias is added to the logits. Equal scores go to the lower expert.
    """
    renormalise: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def check(self) -> None:
        if self.groups < 1 or self.experts % self.groups or not 0 < self.top_groups <= self.groups:
            raise MorayError(f"cannot keep {self.top_groups} of {self.groups} equal groups of {self.experts} experts")
        if self.groups > 1 and (self.rule not in ("grouped", "softmax_topk") or self.experts < 2 * self.groups):
            raise MorayError("groups of experts need a rule that has them, and two experts or more in each")
        if not 0 < self.top_k <= (eligible := self.experts // self.groups * self.top_groups):
            raise MorayError(f"cannot route each token to {self.top_k} of {eligible} experts")


def choose(
    logits: Tensor, bias: Tensor | None, spec: RoutingSpec, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first unless they are `given`, and their weights. `logits` are float32, without bias."""
    score = sqrt_softplus if spec.rule == "sqrt_softplus" else sigmoid
    if spec.rule in ("grouped", "sqrt_softplus"):
        keys = score(logits) if bias is None else score(logits) + bias
    else:
        if bias is not None:
            logits = logits + bias
        keys = logits
    keys = keys.nan_to_num(torch.finfo(keys.dtype).min)
    if spec.top_groups < spec.groups:
        keys = keys.unflatten(1, (spec.groups, -1))
        group_scores = keys.topk(2 if spec.rule == "grouped" else 1).values.sum(-1)
        dropped = group_scores.argsort(dim=1, descending=True, stable=True)[:, spec.top_groups :]
        keys = keys.scatter(1, dropped[..., None].expand(-1, -1, keys.shape[2]), -torch.inf).flatten(1)
    experts = keys.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k] if given is None else given.long()
    if spec.rule in ("sigmoid", "grouped", "sqrt_softplus"):
        weights = score(logits.gather(1, experts))
        if spec.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    elif spec.rule == "topk_softmax" or spec.renormalise:
        weights = logits.gather(1, experts).softmax(1)
    else:
        weights = logits.softmax(1).gather(1, experts)
    return experts, weights * spec.scale


def bfloat16_terms(weight: Tensor) -> Tensor:
    """`[experts, hidden]` as bfloat16 matrices, side by side, whose sum is exactly that: for float32, up to three.

    Tensor cores multiply bfloat16 exactly and sum in float32, so over repeated inputs they give a float32 router.
    """
    terms = [weight.bfloat16()]
    rest = weight.float() - terms[0]
    while len(terms) < 3 and rest.any():
        terms.append(rest.bfloat16())
        rest -= terms[-1]
    return torch.cat(terms, 1)


class Router:
    """One layer's router. Its tensors keep their addresses, so captured graphs survive a new placement."""

    def __init__(
        self,
        spec: RoutingSpec,
        weight: Tensor,
        bias: Tensor | None,
        placement: NDArray[np.int64],
        *,
        deterministic: bool = False,
        fused: bool = True,
        table: Tensor | None = None,
    ) -> None:
        """If `deterministic`, a token's experts and their weights do not depend on the batch. Its replicas do.

        Without `fused`, it runs in plain torch on a GPU too, as a reference. `weight` may be from `bfloat16_terms`.
        `table` is int32 `[vocabulary, top_k]`: the experts of each token id, of which the logits only give the weights.
        """
        spec.check()
        if weight.dim() != 2 or len(weight) != spec.experts or (bias is not None and bias.shape != (spec.experts,)):
            raise MorayError(f"a router's weight {tuple(weight.shape)} or bias does not fit {spec.experts} experts")
        self.spec, self.weight, self.deterministic = spec, weight.contiguous(), deterministic
        self.bias = None if bias is None else bias.to(weight.device, torch.float32)
        self.table = table
        self.replicas = torch.empty(spec.experts, len(placement), dtype=torch.int32, device=weight.device)
        self.replica_counts = torch.empty(spec.experts, dtype=torch.int32, device=weight.device)
        self.load = torch.zeros(spec.experts, dtype=torch.int64, device=weight.device)
        """Tokens routed to each expert since the start, padding left out."""
        self.place(placement)
        self._multiply = invariant_matmul if deterministic else matmul
        self._kernel: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]] | None = None
        if weight.is_cuda and fused:
            from moray.kernels.moe.route import make_router

            self._kernel = make_router(self.state(), deterministic=deterministic)

    def over(self, placement: NDArray[np.int64]) -> "Router":
        """The same router, with no load counted yet, for a `[ranks, slots]` table of any shape."""
        return Router(self.spec, self.weight, self.bias, placement, deterministic=self.deterministic, table=self.table)

    def state(self) -> RouterState:
        return RouterState(
            weight=self.weight,
            bias=self.bias,
            replicas=self.replicas,
            replica_counts=self.replica_counts,
            load=self.load,
            top_k=self.spec.top_k,
            rule=self.spec.rule,
            renormalise=self.spec.renormalise,
            groups=self.spec.groups,
            top_groups=self.spec.top_groups,
            scale=self.spec.scale,
            table=self.table,
        )

    def place(self, placement: NDArray[np.int64]) -> None:
        """Route by this `[ranks, slots]` table of experts from now on."""
        replicas = np.full(tuple(self.replicas.shape), -1, np.int32)
        counts = np.zeros(self.spec.experts, np.int32)
        for slot, expert in enumerate(placement.ravel().tolist()):
            if expert >= 0:
                replicas[expert, counts[expert]] = slot
                counts[expert] += 1
        self._replicated = bool(counts.max() > 1)
        for target, table in ((self.replicas, replicas), (self.replica_counts, counts)):
            source = torch.from_numpy(table)  # pinned, so that the copy waits in the stream and not here
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)

    def __call__(self, x: Tensor, rows: Tensor, ids: Tensor | None = None) -> Routes:
        """`rows` is an int32 scalar on the device: the rows of `x` from there on are padding.

        `ids` are the rows' tokens, for a router with a table. Rows that are no tokens, as in a warm-up, count as id 0.
        """
        if self.table is None:
            ids = None
        elif ids is None:
            ids = self.table.new_zeros(len(x))
        if (terms := self.weight.shape[1] // x.shape[1]) > 1:
            x = x.repeat(1, terms)
        if self._kernel is not None:
            return Routes(*self._kernel(x, rows, ids))
        given = None if self.table is None else self.table[ids]
        experts, weights = choose(self._multiply(x.float(), self.weight.float()), self.bias, self.spec, given)
        turn: Tensor | int = 0
        if self._replicated:
            # The running count turns the choice from step to step, so that single tokens spread over replicas too.
            turn = (torch.arange(len(x), device=x.device)[:, None] + self.load[experts]) % self.replica_counts[experts]
        slots = self.replicas[experts, turn]
        real = max(int(rows), 0)
        if real < x.shape[0]:
            experts = experts[:real]
            slots[real:] = -1
            weights[real:] = 0
        self.load += experts.flatten().bincount(minlength=self.spec.experts)
        return Routes(slots, weights)
