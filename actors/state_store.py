"""What must outlast the controller's process, kept in Ray's own store on the head node."""

import json
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from moray.actors.cluster.private_api import store_delete, store_get, store_put
from moray.messages.groups import BackendNames, Shape
from moray.messages.status import ModelInfo

VERSION = 2


class Memory(NamedTuple):
    model: ModelInfo
    shapes: list[Shape]


class Memo:
    """Without a name it keeps nothing."""

    def __init__(self, name: str | None) -> None:
        self._name, self._kept = name, ""

    def keep(self, memory: Memory) -> None:
        if self._name is None:
            return
        groups = [
            {"placement": np.asarray(shape.placement).tolist(), "backends": shape.backends} for shape in memory.shapes
        ]
        text = json.dumps({"version": VERSION, "model": asdict(memory.model), "groups": groups}, default=sorted)
        if text != self._kept:
            store_put(self._name, text)
            self._kept = text

    def recall(self) -> Memory | None:
        text = self._name and store_get(self._name)
        if not text or (found := json.loads(text))["version"] != VERSION:
            return None
        model = ModelInfo(**found["model"] | {"eos_ids": frozenset(found["model"]["eos_ids"])})
        shapes = []
        for group in found["groups"]:
            table, names = np.array(group["placement"]), group["backends"]
            shapes.append(Shape(table.shape[1], table, BackendNames(*names) if names else None))
        return Memory(model, shapes)

    def forget(self) -> None:
        if self._name:
            store_delete(self._name)
