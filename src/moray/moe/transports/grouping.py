"""Token-major rows as an expert-major batch and back, without waiting for the device."""

import torch
from torch import Tensor

from moray.kernels.operands import aligned
from moray.moe.batch import ExpertMajor, Routes, TokenMajor
from moray.moe.transports.base import padded
from moray.moe.transports.wire import Wire, as_bytes


def group_by_slot(batch: TokenMajor, wire: Wire, scale: Tensor | None) -> tuple[ExpertMajor, Tensor]:
    """The batch, and for each `[row, choice]` its line among the batch's rows, or -1 for another rank's slot."""
    slots, rows = wire.spec.slots, len(batch.slots)
    local = batch.slots.long()
    # chosen[1 + slot, row] is 1 where the row goes to that slot. chosen[0] collects the choices for other ranks.
    chosen = batch.slots.new_zeros(slots + 1, rows).scatter_(0, local.T + 1, 1)
    # A row's line is its slot's first line, plus the number of earlier rows that chose the slot.
    lines = torch.where(local < 0, -1, local * rows + chosen.cumsum(1).gather(0, local.T + 1).T - 1)
    parts = wire.empty(slots * rows + 1)  # the extra row takes the writes to line -1
    for target, source in zip(parts, wire.row_parts(batch.x), strict=True):
        as_bytes(target)[lines] = as_bytes(source)[:, None]
    x = wire.assemble([part[:-1].unflatten(0, (slots, rows)) for part in parts], scale)
    return ExpertMajor(x, chosen[1:].sum(1, dtype=torch.int32), local.numel()), lines


def sum_in_routing_order(results: Tensor, lines: Tensor, routes: Routes) -> Tensor:
    """`lines` says which row of `results` answers each `[token, choice]` that has a slot."""
    results = padded(results, results.shape[1], 1)
    if results.is_cuda and len(lines):
        from moray.kernels.moe.pairs import sum_pairs

        return sum_pairs(*map(aligned, (results, routes.slots, routes.weights, lines)))
    out = torch.zeros(len(lines), results.shape[1], device=results.device)
    for choice, line in enumerate(lines.clamp(min=0).T):
        out += torch.where(routes.slots[:, choice, None] >= 0, results[line] * routes.weights[:, choice, None], 0)
    return out.to(results.dtype)
