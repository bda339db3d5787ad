"""A standby's hold on its rank's weights. Its mapping keeps them on the GPU when the rank's process has ended."""

import gc
import logging
import pickle
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import psutil
import torch
from torch import Tensor

from moray.actors.rank.shared_weights import SharedStorage, SharedWeights, place_weights
from moray.comm import ipc
from moray.engine.progress import Progress
from moray.engine.setup.memory import GIB
from moray.engine.worker import LoadedModel, Worker
from moray.messages.groups import RankAssignment
from moray.models.registry import StoredModel
from moray.moe.table import ALL_TRANSPORTS

logger = logging.getLogger(__name__)
SMALL_BYTES = 1 << 20
WARM_UP_BYTES = 2 * GIB
"""For the warm-up's own steps."""
WARM_UP_TOKENS, WARM_UP_SEQUENCES = 576, 32  # enough to reach every dense kernel


class Standby:
    def __init__(self, shared: bytes, device: torch.device) -> None:
        self._shared: SharedWeights = pickle.loads(shared)
        self._device, self._rank = device, psutil.Process(self._shared.pid)
        torch.zeros(1, device=device)  # which makes the CUDA context
        blocks = {storage.block.address: storage.block for storage in self._shared.storages}
        self._mapped = {address: ipc.map_block(block, device) for address, block in blocks.items()}

    @torch.inference_mode()
    def warm_up(self, assignment: RankAssignment, model: StoredModel) -> None:
        """Import and load all that serving takes, by a warm-up over zeros. It writes nothing of the rank's."""
        storages, config = self._shared.storages, assignment.config
        largest = max(storage.size for storage in storages)
        ALL_TRANSPORTS[assignment.backends.transport].load()
        needed = largest + WARM_UP_BYTES + self._shared.scratch
        if self._device.type == "cuda" and torch.cuda.mem_get_info()[0] < needed:
            logger.warning("a standby has no room to warm up, so it would take over some seconds later")
            return
        zeros = torch.zeros(largest, dtype=torch.uint8, device=self._device)
        places = [self._bytes(one).clone() if one.size <= SMALL_BYTES else zeros[: one.size] for one in storages]
        loaded = place_weights(self._shared, places, self._device)._replace(cache_size=None)
        sizes = {
            "max_num_batched_tokens": min(config.token_budget, WARM_UP_TOKENS),
            "max_num_seqs": min(config.max_num_seqs, WARM_UP_SEQUENCES),
        }
        small = replace(assignment, config=config.model_copy(update=sizes), short=True)
        Worker(small, model, self._device, Progress(), loaded=loaded).model.warm_up_loading()
        del zeros, places, loaded
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def claim(self) -> LoadedModel:
        """Once the rank's KV cache has gone with it, copy the weights to memory that this process can share in turn."""
        self._outlive_rank()
        by_block = defaultdict(list)
        for storage in self._shared.storages:
            by_block[storage.block.address].append(storage)
        copies: dict[int, Tensor] = {}
        for address, storages in by_block.items():
            copies |= {storage.address: self._bytes(storage).clone() for storage in storages}
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            ipc.unmap(self._mapped.pop(address))
        return place_weights(self._shared, [copies[one.address] for one in self._shared.storages], self._device)

    def _bytes(self, storage: SharedStorage) -> Tensor:
        start = storage.address - storage.block.address
        return self._mapped[storage.block.address][start : start + storage.size]

    def _outlive_rank(self) -> None:
        """The driver frees a process's memory with its last thread."""
        with suppress(psutil.NoSuchProcess):
            self._rank.kill()  # Ray asks it to exit, which a process may not do while its device waits
            while self._rank.is_running() and (
                self._rank.status() != psutil.STATUS_ZOMBIE or self._rank.num_threads() > 1
            ):
                time.sleep(0.005)
