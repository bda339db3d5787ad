"""Loading streams a layer at a time."""

import psutil
import torch

from moray.eplb.placement import initial_placement
from moray.models.build import Shard, load_decoder
from moray.models.load import open_weights, read_spec
from tests.checkpoints import write_tiny
from tests.ranks import on_ranks

LAYERS, RANKS = 12, 2


def test_host_memory_grows_by_less_than_two_layers_of_a_ranks_share(tmp_path):
    """The experts stand in for a GPU's: they read every byte, and keep none on the host."""
    folder = write_tiny(tmp_path, "mixtral", num_hidden_layers=LAYERS, hidden_size=128, intermediate_size=4096)
    layer_share = (folder / "model.safetensors").stat().st_size / LAYERS / RANKS

    def growth(_):
        resident = []

        class Elsewhere:
            def __init__(self, *_):
                pass

            def load(self, slot, weights):
                for part in (weights.gate, weights.up, weights.down):
                    part.codes.view(torch.int64).sum()
                resident.append(psutil.Process().memory_info().rss)

        spec = read_spec(folder)
        shard = Shard(initial_placement(LAYERS, 8, RANKS), 1, torch.device("cpu"), spec.experts, Elsewhere)
        load_decoder(open_weights(folder, spec), shard, lambda _: None)
        return max(resident) - resident[0]

    assert 0.5 * layer_share < on_ranks(1, growth)[0] < 2 * layer_share
