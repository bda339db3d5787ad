"""What must outlast the controller's process, kept in Ray's own store on the head node."""

import json
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from moray.actors.cluster.private_api import store_delete, store_get, store_put
from moray.messages.groups import BackendNames, GroupLayout
from moray.messages.status import ModelInfo

VERSION = 2


class SavedState(NamedTuple):
    model: ModelInfo
    layouts: list[GroupLayout]


class StateStore:
    """Without a name it keeps nothing."""

    def __init__(self, name: str | None) -> None:
        self._name, self._kept = name, ""

    def keep(self, memory: SavedState) -> None:
        if self._name is None:
            return
        groups = [
            {"placement": np.asarray(layout.placement).tolist(), "backends": layout.backends}
            for layout in memory.layouts
        ]
        text = json.dumps({"version": VERSION, "model": asdict(memory.model), "groups": groups}, default=sorted)
        if text != self._kept:
            store_put(self._name, text)
            self._kept = text

    def recall(self) -> SavedState | None:
        text = store_get(self._name) if self._name else None
        if not text:
            return None
        found = json.loads(text)
        if found["version"] != VERSION:
            return None
        model = ModelInfo(**found["model"] | {"eos_ids": frozenset(found["model"]["eos_ids"])})
        layouts = []
        for group in found["groups"]:
            table, names = np.array(group["placement"]), group["backends"]
            layouts.append(GroupLayout(table.shape[1], table, BackendNames(*names) if names else None))
        return SavedState(model, layouts)

    def forget(self) -> None:
        if self._name:
            store_delete(self._name)
