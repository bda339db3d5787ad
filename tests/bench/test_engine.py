"""`moray bench engine`: its workloads, its rates, and the check on its results."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from moray.bench import synth
from moray.bench.accuracy import ScoredSample, check_sample
from moray.bench.engine import WorkloadTimer
from moray.bench.workloads import read_workload, read_workloads
from moray.cli.main import main
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from tests.checkpoints import edit_tensors, oracle, random_prompt, reference_logprobs, write_tiny

PROMPT, LENGTH = 30, 60


def sample_of(folder, requests=12):
    """What a right engine would report, by transformers."""
    model, sequences = oracle(folder), [random_prompt(LENGTH, seed) for seed in range(requests)]
    rows = [reference_logprobs(model, tokens)[range(LENGTH - 1), tokens[1:]].tolist() for tokens in sequences]
    return ScoredSample(sequences, rows, PROMPT), EngineConfig(model=str(folder), device="cpu")


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_fp8"])
def test_the_reference_is_transformers(tiny, family):
    assert check_sample(*sample_of(tiny(family), 2))["logprob_error_p99"] < 1e-3


@pytest.mark.parametrize("family", ["mixtral", "deepseek"])
def test_the_reference_ignores_the_scales_of_an_fp8_cache(tmp_path, family):
    def calibrate(tensors):
        for name in [name for name in tensors if name.endswith("o_proj.weight")]:
            tensors |= {name.replace("o_proj.weight", key): torch.tensor(0.02) for key in ("k_scale", "v_scale")}

    sample, config = sample_of(write_tiny(tmp_path, family), 2)
    edit_tensors(tmp_path, calibrate)
    assert check_sample(sample, config.model_copy(update={"kv_cache_dtype": "fp8"}))["logprob_error_p99"] < 1e-3


@pytest.mark.parametrize(
    ("requests", "rows", "share", "message"),
    [
        (range(12), range(LENGTH - 1), 1, "the median may be 0.1"),
        (range(1, 12), range(PROMPT), 0.04, "a batch of prompts, where the 99th percentile"),
        (range(1, 12), range(PROMPT, LENGTH - 1), 0.04, "a batch's decoding, where the 99th percentile"),
        (range(1), range(PROMPT, LENGTH - 1), 0.2, "a lone request's decoding, where the 99th percentile"),
    ],
)
def test_rows_with_the_logprobs_of_other_rows_fail_the_check(tiny, requests, rows, share, message):
    sample, config = sample_of(tiny("gpt_oss"))
    rng, others = random.Random(0), [logprob for row in sample.logprobs for logprob in row]
    places = [(request, row) for request in requests for row in rows]
    for request, row in rng.sample(places, round(share * len(places))):
        sample.logprobs[request][row] = rng.choice(others)
    with pytest.raises(MorayError, match=message):
        check_sample(sample, config)


def test_one_nan_fails_the_check(tiny):
    sample, config = sample_of(tiny("gpt_oss"), 2)
    sample.logprobs[1][3] = torch.nan
    with pytest.raises(MorayError, match="off by nan"):
        check_sample(sample, config)


def test_the_sampling_workloads_have_one_name():
    found = [(len(one.requests), one.requests[0], one.sampling) for one in read_workloads(["sampling"]).values()]
    usual = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    assert found == [
        (1, (128, 256), usual),
        (32, (128, 256), usual),
        (32, (128, 256), usual | {"presence_penalty": 1.5}),
        (256, (64, 192), {"top_p": 0.9}),
        (32, (128, 256), {"logprobs": 5}),
    ]


def test_ragged_lengths_are_those_of_the_published_figures():
    workloads = read_workloads(["r1"])
    ragged = workloads["256x~700/~150"]
    assert (len(workloads), ragged.prompt_tokens, ragged.output_tokens) == (7, 237219, 46523)
    assert read_workload("256x~700/~150,top_k=20").requests == ragged.requests


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4x~/8", "nor like 32x128/512"),
        ("4x8/8,topk=2", "'topk' is none of decode, temperature"),
        ("4x8/8,top_k", "top_k needs a number"),
        ("single,top_p=2", "top_p: Input should be less than or equal to 1"),
        ("4x8/8,decode=2", "decode is true or false"),
        ("4x8/1,decode=true", "more than one output token"),
    ],
)
def test_a_bad_workload_is_explained(text, message):
    with pytest.raises(MorayError, match=message):
        read_workload(text)


@pytest.mark.parametrize(
    ("text", "rate"), [("4x10/1", 40 / 42), ("4x10/6,top_k=5", 24 / 52), ("4x10/6,decode=true", 20 / 10)]
)
def test_what_a_rate_counts(monkeypatch, text, rate):
    """A prompt token takes a second here, and a step two."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("moray.bench.engine.time", clock)

    def generate(prompts, params, use_tqdm):
        assert {each.top_k for each in params} == {5 if "top_k" in text else 0}
        clock.now += sum(map(len, prompts)) + 2 * params[0].max_tokens
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * each.max_tokens)]) for each in params]

    assert WorkloadTimer(SimpleNamespace(generate=generate), range(9)).rate(read_workload(text)) == rate


def test_the_command_on_a_narrow_r1_rank(tmp_path, monkeypatch, capsys):
    narrow = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "vocab_size": 256}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128}
    monkeypatch.setitem(synth.MODELS, "r1-rank", synth.R1_RANK | narrow)
    monkeypatch.setattr(synth, "WRITERS", 2)
    synth.write_checkpoint("r1-rank", tmp_path, "fp8", 2)
    workloads = ["3x20/4", "3x~6/~4,top_p=0.9,logprobs=2"]
    flags = ["--device", "cpu", "--kv-cache-memory-bytes", "8M", "--repeats", "1", "--json"]
    flags += ["--all2all-backend", "alltoall"]
    main(["bench", "engine", str(tmp_path), *flags, *(f"--workload={text}" for text in workloads)])
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [text for text, rate in row["tokens_per_s"].items() if rate > 0] == workloads
    assert (row["transport"], row["lone_rank_all2all"]) == ("alltoall", True)
    assert row["logprob_error"] <= row["logprob_error_p99"] < 0.1
