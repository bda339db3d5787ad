"""From hidden states to slots: the router's projection, its top-k rule, and the choice among replicas."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.moe.batch import Routes


@dataclass(frozen=True)
class RoutingSpec:
    experts: int
    top_k: int
    rule: Literal["softmax_topk", "topk_softmax"]
    renormalise: bool = False


class Router:
    """One layer's router. Its tensors keep their addresses, so captured graphs survive a new placement."""

    def __init__(self, spec: RoutingSpec, weight: Tensor, bias: Tensor | None, placement: NDArray[np.int64]) -> None:
        self.spec, self.weight, self.bias = spec, weight, bias
        self.replicas = torch.empty(spec.experts, len(placement), dtype=torch.int32, device=weight.device)
        self.replica_counts = torch.empty(spec.experts, dtype=torch.int32, device=weight.device)
        self.load = torch.zeros(spec.experts, dtype=torch.int64, device=weight.device)
        """Tokens routed to each expert since the start, padding left out."""
        self.place(placement)

    def place(self, placement: NDArray[np.int64]) -> None:
        """Route by this `[ranks, slots]` table of experts from now on."""
        replicas = np.full(tuple(self.replicas.shape), -1, np.int32)
        counts = np.zeros(self.spec.experts, np.int32)
        for slot, expert in enumerate(placement.ravel().tolist()):
            if expert >= 0:
                replicas[expert, counts[expert]] = slot
                counts[expert] += 1
        self.replicas.copy_(torch.from_numpy(replicas))
        self.replica_counts.copy_(torch.from_numpy(counts))

    def __call__(self, x: Tensor, rows: Tensor) -> Routes:
        """`rows` is an int32 scalar on the device: the rows of `x` from there on are padding."""
        logits = torch.nn.functional.linear(x, self.weight, self.bias).float()
        chosen, experts = logits.topk(self.spec.top_k)
        if self.spec.rule == "topk_softmax" or self.spec.renormalise:
            weights = chosen.softmax(-1)
        else:
            weights = logits.softmax(-1).gather(1, experts)
        row = torch.arange(len(x), device=x.device)[:, None]
        real = row < rows
        # The running count turns the choice from step to step, so that single tokens spread over replicas too.
        slots = self.replicas[experts, (row + self.load[experts]) % self.replica_counts[experts]]
        self.load.index_add_(0, experts.flatten(), real.expand_as(experts).flatten().long())
        return Routes(torch.where(real, slots, -1), torch.where(real, weights, 0))
