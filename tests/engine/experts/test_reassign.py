"""A rank that is given other experts holds the very bytes that it would have loaded."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moray.config.engine import EngineConfig
from moray.engine.experts import donation, read_ahead, reassign
from moray.engine.experts.records import record_bytes
from moray.engine.progress import Progress
from moray.engine.setup.preflight import preflight_here
from moray.eplb.placement import initial_placement, spread
from moray.errors import ModelChanged
from moray.models.loader.build import Shard, load_decoder
from tests.checkpoints import flip_a_bit, write_tiny
from tests.models.loader.test_int4 import AWQ, by_awq, write_pair

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Model:
    def __init__(self, folder, device):
        self.resolved = resolved = preflight_here(EngineConfig(model=str(folder), device=device, data_parallel_size=1))
        self.halves = initial_placement(resolved.spec.num_moe_layers, resolved.spec.routing.experts, 2)
        self._shard = Shard(self.halves, 0, torch.device(device), resolved.experts, resolved.backends.experts.load())

    def shard(self, table):
        return replace(self._shard, placement=table)

    def load(self, table):
        return load_decoder(self.resolved.weights, self.shard(table), lambda done: None)

    def assert_holds(self, decoder, table):
        assert np.array_equal(reassign.routed_placement(decoder.moe_layers, *table.shape[1:]), table)
        for ours, fresh in zip(decoder.moe_layers, self.load(table).moe_layers, strict=True):
            for slot in range(table.shape[2]):
                assert all(map(torch.equal, record_bytes(ours.experts, slot), record_bytes(fresh.experts, slot)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_fp8", "llama4", "awq"])
@torch.inference_mode()
def test_slots_are_added_shuffled_and_taken_away(tiny, tmp_path, monkeypatch, family, device):
    folder = write_pair(tiny("qwen3"), tmp_path, AWQ, {"proj$": by_awq(128)})[0] if family == "awq" else tiny(family)
    model, rng = Model(folder, device), np.random.default_rng(0)
    table = model.halves
    decoder, layers = model.load(table), len(table)
    expert_bytes = sum(map(len, record_bytes(decoder.moe_layers[0].experts, 0)))
    monkeypatch.setattr(read_ahead, "BATCH_BYTES", 3 * expert_bytes)
    monkeypatch.setattr(reassign, "PACK_BYTES", 2 * expert_bytes)
    for ranks in (2, 1, 1, 2):
        old, table = table, rng.permuted(table.reshape(layers, -1), axis=1).reshape(layers, ranks, -1)
        reassign.reassign_experts(decoder, model.resolved.weights, model.shard(old), model.shard(table), Progress())
        model.assert_holds(decoder, table)


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_what_peers_do_not_give_whole_comes_from_the_checkpoint(tiny, monkeypatch, device):
    model = Model(tiny("gpt_oss"), device)
    table, everything = model.halves, model.halves.reshape(len(model.halves), 1, -1)[..., ::-1].copy()
    donor, empty = model.load(everything), np.where(np.arange(2)[:, None] == 0, -1, table)
    monkeypatch.setattr(donation, "PIECE_BYTES", 10_000)

    def ask(piece):
        if piece.expert == 2 and piece.start:  # the donor is lost in the middle of it
            return None
        return donation.copy_piece(donor.moe_layers, everything[:, 0], piece).wait().numpy()

    decoder = model.load(empty)
    filled = donation.take_from_peers(decoder.moe_layers, table, 0, ask, lambda done: None)
    assert np.array_equal(filled, np.where(table == 2, -1, table))
    reassign.reassign_experts(decoder, model.resolved.weights, model.shard(filled), model.shard(table), Progress())
    model.assert_holds(decoder, table)


@pytest.mark.gpu
@torch.inference_mode()
def test_a_few_more_slots_and_back_strand_no_memory(tmp_path):
    sizes = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    model = Model(write_tiny(tmp_path, "mixtral", **sizes), "cuda")
    table = initial_placement(8, 8, 2, 4)
    decoder = model.load(table)
    layer_bytes = 7 * sum(map(len, record_bytes(decoder.moe_layers[0].experts, 0)))

    def stranded():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    before = stranded()
    for redundant in (6, 4):
        old, table = table, spread(table, 2, redundant)
        reassign.reassign_experts(decoder, model.resolved.weights, model.shard(old), model.shard(table), Progress())
        assert stranded() < before + layer_bytes


@torch.inference_mode()
def test_an_expert_that_has_changed_since_it_was_first_read_is_refused(tmp_path):
    """The samples of a large file miss the bit, so only the tensor's own checksum tells."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024}
    model = Model(write_tiny(tmp_path, "mixtral", **sizes), "cpu")
    table, swapped = model.halves, model.halves[:, ::-1]
    decoder = model.load(table)
    model.load(swapped)
    flip_a_bit(tmp_path, f"model.layers.1.block_sparse_moe.experts.{swapped[1, 0, 0]}.w2.weight")
    model.resolved.model.files.verify(["model.safetensors"])
    with pytest.raises(ModelChanged):
        reassign.reassign_experts(decoder, model.resolved.weights, model.shard(table), model.shard(swapped), Progress())


@pytest.mark.parametrize("family", ["gpt_oss", "gpt_oss_bf16", "deepseek_fp8", "llama4", "mixtral"])
def test_no_part_of_an_expert_is_read_twice(tiny, monkeypatch, family):
    weights, names = Model(tiny(family), "cpu").resolved.weights, []
    read = weights.source.read
    monkeypatch.setattr(
        weights.source, "read", lambda name, *rest, **more: names.append(name) or read(name, *rest, **more)
    )
    weights.expert(0, 1)
    assert len(names) == len(set(names)) > 1
