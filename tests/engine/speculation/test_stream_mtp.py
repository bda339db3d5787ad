"""DeepSeek-V4's prediction layer. transformers lacks it, so the reference is put together from its other modules."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import (
    _gains,
    _linear,
    assert_greedy_matches,
    assert_within_bf16_error,
    edit_tensors,
    oracle,
    random_prompt,
    write_tiny,
)
from tests.engine.speculation.eagle3_reference import TEXT
from tests.engine.speculation.standins import padded
from tests.engine.speculation.test_drafters import draft_logits
from tests.ranks import Engines, request

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """The tiny model with a prediction layer, and a model whose only layer that is."""
    root = tmp_path_factory.mktemp("stream_mtp")
    alone = write_tiny(root / "alone", "deepseek_v4", num_hidden_layers=1, num_hash_layers=0, vocab_size=300)

    def add(tensors):
        for name, tensor in load_file(alone / "model.safetensors").items():
            if match := re.fullmatch(r"(?:model\.)?(?:layers\.0\.(.*)|(hc_head.*|norm\.weight))", name):
                tensors[f"mtp.0.{match[1] or match[2]}"] = tensor
        for part in "eh":
            tensors |= _linear(f"mtp.0.{part}_proj", 128, 128) | {f"mtp.0.{part}norm.weight": _gains(128)}

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return edit_tensors(shutil.copytree(tiny("deepseek_v4"), root / "whole"), add), alone


def last_streams(model, tokens, first=None):
    """And the model's result, if `first` stands for the streams that it begins with."""
    kept = []
    with (
        model.hc_head.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])),
        model.layers[0].register_forward_pre_hook(lambda _, inputs: inputs if first is None else (first, *inputs[1:])),
    ):
        result = model(tokens, use_cache=False).last_hidden_state
    return kept[0], result


@pytest.mark.parametrize("tp_size", [1, 2])
def test_its_logits(folders, tp_size):
    heard = draft_logits(folders[0], MTP, tensor_parallel_size=tp_size, max_num_seqs=8, kv_cache_memory_bytes=1 << 27)
    (target, layer), stored, tokens = (
        map(oracle, folders),
        load_file(folders[0] / "model.safetensors"),
        torch.tensor([TEXT]),
    )

    def projected(part, x):
        normed = torch.nn.functional.rms_norm(x, [128], stored[f"mtp.0.{part}norm.weight"].float(), 1e-5)
        return normed @ stored[f"mtp.0.{part}_proj.weight"].float().T

    with torch.inference_mode():
        states, _ = last_streams(target.model, tokens)
        for (start, index), logits in heard.items():
            streams = states[:, :start]
            for end in range(start, start + index + 1):  # each pass adds a row, with its own last streams
                embedded = projected("e", target.model.embed_tokens(tokens[:, 1 : end + 1]))[:, :, None]
                own, result = last_streams(layer.model, tokens[:, :end], projected("h", streams) + embedded)
                streams = torch.cat([streams, own[:, -1:]], 1)
            torch.testing.assert_close(logits, target.lm_head(result[0, -1]), atol=2e-3, rtol=0)


def test_the_tokens_stay_the_same_in_micro_batches_and_beside_an_idle_rank(folders):
    flags, prompt = {"enable_dbo": True, "dbo_prefill_token_threshold": 2}, random_prompt(118)
    with Engines(folders[0], 2, speculative_config=MTP, after=padded, **flags) as engines:
        (result,) = engines.generate([request(prompt, 14)])
        assert engines.call(lambda engine: engine.totals.draft_tokens) > 14
    assert_greedy_matches(oracle(folders[0]), prompt, result.tokens, result.logprobs)


@pytest.mark.gpu
def test_and_on_a_gpu_bit_for_bit(folders):
    """At this temperature a draft is often right, since it is drawn with the noise of its position."""
    flags = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 256, "deterministic": True}
    prompts, found = [random_prompt(length) for length in (3, 100, 230)], []
    for speculation in ({}, MTP):
        with Engines(folders[0], speculative_config=speculation, kv_cache_memory_bytes=1 << 27, **flags) as engines:
            found.append(engines.generate([request(prompt, 60, temperature=20) for prompt in prompts]))
            accepted = engines.call(lambda engine: sum(engine.totals.accepted_by_position))
    assert accepted > 20
    assert [(one.tokens, one.logprobs) for one in found[0]] == [(one.tokens, one.logprobs) for one in found[1]]
    sequences = [(prompt + one.tokens, one.logprobs) for prompt, one in zip(prompts, found[1], strict=True)]
    assert_within_bf16_error(folders[0], sequences)


def test_a_checkpoint_without_that_layer_is_refused(tiny):
    with pytest.raises(AssertionError, match=r"has no mtp\.0\.hnorm\.weight"):
        Engines(tiny("deepseek_v4"), speculative_config=MTP)
