"""Logits outside a graph. The ranks of a TP group split the LM head, but only the leader knows which rows need it."""

import numpy as np
from torch import Tensor

from moray.comm.tensor_parallel import TPGroup
from moray.engine.runner.uploads import upload
from moray.models.decoder import Decoder

RowChoice = slice | list[int]


class LmHead:
    def __init__(self, decoder: Decoder, tp_group: TPGroup) -> None:
        self._decoder, self._tp_group = decoder, tp_group

    def logits(self, hidden: Tensor, rows: RowChoice) -> Tensor:
        """On the leader, while the other ranks are in `finish`."""
        return self._compute(hidden, self._tp_group.announce(rows))

    def finish(self, hidden: Tensor) -> None:
        """Collective. The leader says that it needs no more logits of this step; until then, the others help."""
        nothing: RowChoice | None = None
        while (rows := self._tp_group.announce(nothing)) is not None:
            self._compute(hidden, rows)

    def _compute(self, hidden: Tensor, rows: RowChoice) -> Tensor:
        chosen = hidden[rows] if isinstance(rows, slice) else hidden[upload(np.array(rows), hidden.device)]
        return self._decoder.logits(chosen, self._tp_group)
