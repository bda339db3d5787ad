"""An expert as the bytes of its record, which is how it travels from one rank's slot to another's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moray.moe.experts.base import Experts


def record_bytes(experts: Experts, slot: int) -> list[Tensor]:
    return [part.view(-1).view(torch.uint8) for part in experts.record(slot)]


def record_shapes(experts: Experts) -> tuple[tuple[int, ...], ...]:
    return tuple((*part.shape, part.element_size()) for part in experts.record(0))


def byte_range(parts: list[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    """Of the parts, as if they lay end to end."""
    offset = 0
    for part in parts:
        if start < offset + len(part) and offset < stop:
            yield part[max(start - offset, 0) : stop - offset]
        offset += len(part)


def scatter(source: Tensor, targets: list[Tensor]) -> None:
    if targets:
        for target, part in zip(targets, source.split([len(target) for target in targets]), strict=True):
            target.copy_(part)
