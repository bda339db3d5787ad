"""A standby goes on with a rank's weights when that rank's process has ended, and reads no checkpoint."""

import json

import pytest
import torch

from moray.actors.rank.shared_weights import share_weights
from moray.actors.rank.standby import Standby
from moray.engine.worker import Worker
from moray.models.loader.checkpoint import Checkpoint
from tests.checkpoints import FAMILIES, random_prompt
from tests.drafters import write_eagle3, write_with_mtp
from tests.moe.standins import ipc
from tests.ranks import Engines, request

GPU = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 128}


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
