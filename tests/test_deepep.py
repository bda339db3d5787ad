"""`moray serve` of gpt-oss-20b at full width, as two ranks on one GPU over DeepEP."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.checkpoints import assert_within_bf16_error, random_prompt
from tests.server import serve

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("deep_ep"), reason="needs DeepEP")]
FLAGS = [
    "--device", "cuda", "--data-parallel-size", 2, "--gpus-per-rank", 0.5, "--enable-expert-parallel",
    "--all2all-backend", "deepep_high_throughput", "--skip-tokenizer-init",
]  # fmt: skip


def synthesise(folder, layers):
    command = [sys.executable, "-m", "moray.bench.synth", "gpt-oss-20b", folder, "--layers", str(layers)]
    subprocess.run(command, check=True)
    return folder


def ask_at_once(server, jobs):
    """Each job is (prompt, tokens, rank). Returns each one's tokens and logprobs."""

    def ask(job):
        prompt, count, rank = job
        choice = server.complete(prompt, rank, max_tokens=count, logprobs=0)
        assert len(choice["token_ids"]) == count
        return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(ask, jobs))


def assert_undisturbed(server):
    (group,) = server.request("/moray/status")["groups"]
    expected = {"transport": "deepep_high_throughput", "experts": "moray", "weight_format": "mxfp4", "restarts": 0}
    assert group.items() >= (expected | {"state": "serving"}).items()
    return group["ranks"][0]["step"]


def test_the_whole_model_answers_30_concurrent_requests(tmp_path):
    with serve(synthesise(tmp_path, 24), *FLAGS) as server:
        started = time.monotonic()
        answers = ask_at_once(server, [(random_prompt(50 + 20 * i, vocab=200_000), 16, None) for i in range(30)])
        steps = assert_undisturbed(server)
        print(f"30 requests in {time.monotonic() - started:.1f} s and {steps} steps")
    assert steps < 30 * 16 / 4
    assert all(-12 < logprob < 0 for _, logprobs in answers for logprob in logprobs)


def test_four_layers_survive_uneven_bursts_and_agree_with_transformers(tmp_path):
    folder, rng, answers = synthesise(tmp_path, 4), random.Random(0), []
    with serve(
        folder, *FLAGS, "--gpu-memory-utilization", 0.25, "--step-timeout", 20, "--recovery-timeout", 1
    ) as server:
        for burst in range(20):
            ranks = rng.choice([[0], [1], [0, 1], [0, 0, 0, 1]])
            lengths = rng.choices([1, 2, 30, 129, 600, 3000], [2, 2, 4, 4, 2, 1], k=rng.choice([1, 2, 5, 13, 30]))
            jobs = [
                (random_prompt(n, rng.randrange(10**6), 200_000), rng.randint(1, 12), rng.choice(ranks))
                for n in lengths
            ]
            started = time.monotonic()
            answers += ask_at_once(server, jobs)
            print(f"burst {burst}: {len(jobs)} requests on ranks {set(ranks)} in {time.monotonic() - started:.1f} s")
            assert_undisturbed(server)
            time.sleep(3 if burst == 10 else rng.uniform(0, 0.5))
        print(f"{len(answers)} requests in {assert_undisturbed(server)} steps")
    assert_within_bf16_error(folder, answers[::3], "cuda")
