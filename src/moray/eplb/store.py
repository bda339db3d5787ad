"""The live placement, kept in a folder from one deployment to the next."""

import hashlib
import json
import logging
from functools import partial
from pathlib import Path

import numpy as np

from moray.config.engine import EngineConfig
from moray.eplb.files import check_writable, exists, read_placement_for, saved_placement, write_placement
from moray.eplb.placement import Placement, with_layers
from moray.eplb.volume import BackgroundWriter, VolumeError, with_deadline
from moray.errors import MorayError
from moray.messages.pin import ModelPin

logger = logging.getLogger(__name__)


class PlacementStore:
    """A file's name says what it suits, so another model, size of group or `placement_file` starts afresh."""

    def __init__(self, folder: str, config: EngineConfig, pin: ModelPin) -> None:
        start = saved_placement(config.eplb_config, config.group_size)
        redundant = config.eplb_config.num_redundant_experts
        facts = [config.model, pin.files["config.json"], redundant, None if start is None else start.tolist()]
        if config.hf_overrides:
            facts.append(json.dumps(config.hf_overrides, sort_keys=True, default=str))
        self._key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
        self._folder = Path(folder).expanduser()
        self._kept: Placement | None = None
        self._is_unread = False
        self._writer = BackgroundWriter(self._folder)
        try:
            with_deadline(check_writable, self._path(config.group_size))
        except VolumeError as error:
            logger.warning("%s. The placement will be kept once that heals", error)

    def recall(self, ranks: int) -> Placement | None:
        """A damaged file or volume must not keep the model from serving."""
        path = self._path(ranks)
        try:
            if not with_deadline(exists, path):
                return None
            self._kept = with_deadline(partial(read_placement_for, ranks=ranks), path)
        except MorayError as error:
            logger.warning("%s. Starting without the kept placement", error)
            self._is_unread = isinstance(error, VolumeError)
            return None
        logger.info("starting from the placement kept in %s", path)
        return self._kept

    def keep(self, table: Placement) -> None:
        """Returns at once, and writes only what has changed. After a failure, the next call tries again."""
        if self._is_unread:  # the table that it started with must not replace a balanced one
            self._kept, self._is_unread = table, False
        kept = self._kept
        if kept is not None and kept.shape[:2] == (len(table) + 1, table.shape[1]):  # from a run with `mtp`
            table = with_layers(table, len(kept), kept)
        if kept is None or not np.array_equal(table, kept):
            self._writer.submit(partial(self._write, table))

    def flush(self) -> None:
        self._writer.flush()

    def _write(self, table: Placement) -> None:
        write_placement(self._path(table.shape[1]), table)
        self._kept = table

    def _path(self, ranks: int) -> Path:
        return self._folder / f"placement-{ranks}-ranks-{self._key}.json"
