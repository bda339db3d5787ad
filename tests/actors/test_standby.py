"""A standby goes on with a rank's weights when that rank's process has ended, and reads no checkpoint."""

import json
import pickle
from ctypes import Structure, c_int64, c_void_p

import pytest
import torch

from moray.actors.rank.shared_weights import place_weights, share_weights
from moray.actors.rank.standby import Standby
from moray.engine.worker import LoadedModel, Worker
from moray.errors import MorayError
from moray.models.loader.checkpoint import Checkpoint
from tests.checkpoints import FAMILIES, random_prompt
from tests.drafters import write_eagle3, write_with_mtp
from tests.moe.standins import ipc
from tests.ranks import Engines, request

GPU = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 128}


class Matrix(Structure):
    _fields_ = (("codes", c_void_p), ("scales", c_void_p), ("size", c_int64))


class Layer(Structure):
    _fields_ = (("matrix", Matrix),)


def assert_the_standby_answers_alike(folder, before=None, **flags):
    def answer(engines):
        [result] = engines.generate([request(random_prompt(40), 6)])
        return result.tokens, result.logprobs

    def inherit(assignment, model, device, progress, transport):
        standby = Standby(shared, device)
        standby.warm_up(assignment, model)
        Checkpoint.read = None
        return Worker(assignment, model, device, progress, loaded=standby.claim())

    with Engines(folder, before=before, **flags) as first:
        expected = answer(first)
        shared = first.call(lambda engine: share_weights(engine.worker.loaded, engine.worker.device))
        with Engines(folder, before=before, make_worker=inherit, **flags) as second:
            assert not first._processes.processes[0].is_alive()
            second.call(lambda engine: len(torch.ones(1 << 26, device=engine.worker.device)))  # over whatever was freed
            assert answer(second) == expected


@pytest.mark.parametrize("family", ["gpt_oss", "qwen35"])
def test_on_the_cpu(tiny, tmp_path, family):
    assert_the_standby_answers_alike(tiny(family), lambda _: ipc.install(tmp_path))


def test_only_the_pointers_in_a_kernels_arguments_follow_their_tensors(monkeypatch):
    monkeypatch.setattr("moray.comm.ipc.share", lambda storage: None)
    old, new = torch.zeros(64, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8)
    inside = old.data_ptr() + 8

    def moved(*model):
        shared = pickle.loads(share_weights(LoadedModel(model, None, 0, None), old.device))
        return place_weights(shared, [new], old.device).decoder

    _, layer, number = moved(old, Layer(Matrix(inside, None, inside)), inside)
    assert (layer.matrix.codes, layer.matrix.scales) == (new.data_ptr() + 8, None)
    assert layer.matrix.size == number == inside
    with pytest.raises(MorayError, match="in none of the model's tensors"):
        moved(Matrix(inside))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(tiny, family):
    assert_the_standby_answers_alike(tiny(family), **GPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_with_a_draft_model(tiny, tmp_path, method, device):
    config = {"method": method, "num_speculative_tokens": 2}
    folder = write_with_mtp(tmp_path / "model", "deepseek") if method == "mtp" else tiny("qwen3")
    if method == "eagle3":
        hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
        config["model"] = str(write_eagle3(tmp_path / "drafter", hidden))
    flags = GPU if device == "cuda" else {"before": lambda _: ipc.install(tmp_path)}
    assert_the_standby_answers_alike(folder, speculative_config=config, deterministic=True, **flags)
