"""The two layouts in which rows reach the experts. The layout says who applies the router's weights."""

from dataclasses import dataclass

from torch import Tensor

from moray.quant.tensor import QuantTensor


@dataclass(frozen=True)
class Routes:
    """Where each token goes, in routing order."""

    slots: Tensor  # int32 [tokens, top_k]: rank * slots per rank + local slot; -1 on padding rows
    weights: Tensor  # float32 [tokens, top_k]


@dataclass(frozen=True)
class TokenMajor:
    """One row per token. The experts return `[tokens, hidden]`: the weighted sum over their own slots.

    A row with no slot here may hold anything, NaN included, and its result is zero.
    """

    x: QuantTensor  # [tokens, hidden]
    slots: Tensor  # int32 [tokens, top_k]: local slots, -1 where the choice lives elsewhere
    weights: Tensor  # float32 [tokens, top_k]
    live: Tensor | None = None
    """An int32 on the device. Rows from there on have no slot, and their results may be anything."""


@dataclass(frozen=True)
class ExpertMajor:
    """Rows grouped by slot. The experts return `[slots, capacity, hidden]` unweighted; `combine` weights it.

    Rows past a slot's count may hold anything, on the way in and on the way out.
    """

    x: QuantTensor  # [slots, capacity, hidden]
    counts: Tensor  # int32 [slots], on the device
    most_rows: int | None = None
    """No fewer than the sum of the counts, where the host knows a bound. It only chooses among kernels."""


Batch = TokenMajor | ExpertMajor
