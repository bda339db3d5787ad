"""What every draft model offers.

It is one layer with a KV cache of its own. Its row at a position takes a hidden state of that position and the token
of the next, and predicts the token after that. The state is the target's, or that of its own last pass.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moray.comm.tensor_parallel import TPGroup
from moray.kernels.dense.twins import Delta
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard
from moray.models.loader.weights import Weights
from moray.models.mixers.base import PLAIN
from moray.models.spec import ModelSpec

Pass = Generator[None, None, Tensor]


@dataclass(frozen=True)
class DraftDecoder(Decoder):
    carried: Tensor
    """The hidden states for the next pass's rows, at an address that graphs can hold. Whole on each TP rank."""
    given: Tensor
    """Likewise, the target's states for a pass that follows the target."""
    vocabulary: Tensor | None
    """The token of each of its logits, if it lacks some."""

    def tap(self, target: Decoder) -> Decoder:
        """The target, made to keep what `of_target` needs besides its result."""
        return target

    def of_target(self, hidden: Tensor, tp_group: TPGroup) -> Tensor:
        """Collective in the TP group. Rows for `given`, from the target's last step, whose result is `hidden`."""
        return hidden

    def receive(self, rows: int, tp_group: TPGroup) -> None:
        """Collective in the TP group: from `given` to `carried`, unless they are one tensor."""

    def _own_carried(self, rows: int, tp_group: TPGroup) -> Tensor:
        return self.carried[tp_group.index * rows : (tp_group.index + 1) * rows]

    def _normed(self, rows: Tensor, gain: Tensor, delta: Delta = None) -> Tensor:
        """Adds `delta` to the rows first."""
        plain = self.ops.add_rms_norm_to(rows, delta, gain, self.spec.eps, 1.0, PLAIN, True).plain
        assert plain is not None
        return plain


class StoredDrafter(Protocol):
    """A draft model that fits its target, as far as their configs tell."""

    @property
    def spec(self) -> ModelSpec:
        """Of its one layer. If that has experts, they are the last layer of the placement."""

    def check(self, target: Weights) -> None:
        """Raises unless all its tensors are there, in their shapes."""

    def load(self, target: Decoder, weights: Weights, shard: Shard, rows: int) -> DraftDecoder:
        """`weights` and `shard` are the target's. A pass has at most `rows` in its TP group."""


def zero_rows(target: Decoder, rows: int, states: int = 1) -> Tensor:
    return torch.zeros_like(target.embedding[:1]).repeat(rows, states)
