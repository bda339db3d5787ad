"""Loading streams a layer at a time."""

import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from moray.bench.synth import write_checkpoint
from moray.config.engine import EngineConfig
from moray.engine.setup.preflight import preflight_here
from moray.eplb.placement import initial_placement
from moray.models.loader.build import Shard, load_decoder
from moray.models.registry import open_weights, read_spec
from moray.moe.experts.reference import TorchExperts
from tests.checkpoints import FAMILIES, write_tiny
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

            def load(self, experts):
                for weights in experts.values():
                    for part in (weights.gate, weights.up, weights.down):
                        part.codes.view(torch.int64).sum()
                resident.append(psutil.Process().memory_info().rss)

        spec = read_spec(folder)
        shard = Shard(initial_placement(LAYERS, 8, RANKS), 1, torch.device("cpu"), spec.experts, Elsewhere)
        load_decoder(open_weights(folder, spec), shard, lambda _: None)
        return max(resident) - resident[0]

    assert 0.5 * layer_share < on_ranks(1, growth)[0] < 2 * layer_share


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_keeps_no_file_mapped_through_which_a_later_write_could_reach_it(tmp_path, family):
    spec = read_spec(write_tiny(tmp_path, family))
    experts = replace(spec.experts, dtype=torch.bfloat16)  # as they are stored, so that no conversion makes the copy
    shard = Shard(initial_placement(spec.num_moe_layers, 8, 1), 0, torch.device("cpu"), experts, TorchExperts)
    decoder = load_decoder(open_weights(tmp_path, spec), shard, lambda _: None)
    assert decoder.layers and str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.gpu
def test_the_same_on_a_gpu_at_qwen3s_real_size(tmp_path):
    """The embedding and the head are each about two layers of a rank's share."""
    from moray.moe.experts.fused import FusedExperts

    write_checkpoint("qwen3-30b-a3b", tmp_path, "fp8", layers := 6)
    layer_share = min(path.stat().st_size for path in tmp_path.glob("*.safetensors")) / RANKS

    def growth(group):
        settings = {"model": str(tmp_path), "device": "cuda", "data_parallel_size": RANKS, "all2all_backend": "naive"}
        found = preflight_here(EngineConfig.parse(settings))
        shard = Shard(initial_placement(layers, 128, RANKS), 1, group.device, found.experts, FusedExperts)
        # CUDA and the kernels take their memory once, whatever the model.
        FusedExperts(found.experts, 1, group.device).load({0: found.weights.expert(0, 0)})
        found.weights.source.release()
        process, done = psutil.Process(), threading.Event()
        resident = [process.memory_info().rss]

        def watch():
            while not done.wait(0.002):
                resident.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        load_decoder(found.weights, shard, lambda _: None)
        done.set()
        return max(resident) - resident[0]

    (grown,) = on_ranks(1, growth, "cuda")
    print(f"resident memory grew by {grown >> 20} MiB; a layer's share is {int(layer_share) >> 20} MiB")
    assert 0 < grown < 2 * layer_share
