"""`moray serve` over each transport, as two ranks that share a GPU, and `moray bench all2all`."""

import inspect
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch

from moray.engine.runner.graphs import GraphPool
from moray.messages.plan import StepPlan
from moray.moe.table import DEEPEP_BY_STEP, TRANSPORTS
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.probe import is_right, multiply, sample
from moray.quant.tensor import Format
from tests.checkpoints import assert_within_bf16_error, random_prompt
from tests.hardware import need
from tests.ranks import on_ranks
from tests.server import MORAY, serve

pytestmark = pytest.mark.gpu
FLAGS = "--device cuda -dp 2 --skip-tokenizer-init --max-num-seqs 8 --max-num-batched-tokens 512"


def serve_and_check(folder, *flags):
    """Single requests, which leave a DP rank idle, and then a burst. Returns the group's status."""
    with serve(folder, *FLAGS.split(), "--kv-cache-memory-bytes", 1 << 26, *flags) as server:

        def ask(length):
            choice = server.complete(prompt := random_prompt(length, length), max_tokens=20, logprobs=0)
            return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(8) as pool:
            answers = [ask(5), ask(700), *pool.map(ask, [1, 2, 17, 33, 64, 130, 257, 400])]
        (group,) = server.request("/moray/status")["groups"]
        print(f"{len(answers)} answers over {group['transport']}, with {group['graphs']} graphs")
        assert_within_bf16_error(folder, answers)
    assert group["graphs"] and not group["restarts"]
    return group


@pytest.mark.parametrize("name", [*TRANSPORTS, "auto"])
def test_the_server_answers(tiny, name):
    need(backend := TRANSPORTS.get(name, DEEPEP_BY_STEP))
    group = serve_and_check(tiny("gpt_oss"), "--gpus-per-rank", 0.5, "--all2all-backend", name)
    assert group["transport"] == backend.name


def test_qwen3_fp8_as_four_processes(tiny):
    flags = ["-tp", 2, "--gpus-per-rank", 0.25, "--all2all-backend", "alltoall", "--moe-activations", "bf16"]
    assert len(serve_and_check(tiny("qwen3_fp8"), *flags)["ranks"]) == 4


def test_an_eager_deepep_dispatch_behind_a_queued_graph_gets_its_own_count():
    """The graph's dispatch writes its count to the word from which the host reads that of the eager one."""
    need(backend := TRANSPORTS["deepep_high_throughput"])

    def main(group):
        spec = TransportSpec(256, 4, 2, 16, torch.bfloat16)  # every token visits both ranks
        transport = backend.load()(spec, group)
        many, few = (sample(spec, group.rank, 2, tokens, group.device) for tokens in (16, 3))

        def trip(given, plan):
            batch, handle = transport.dispatch(*given, plan)()
            assert len(batch.slots) == sum(plan.rows)
            return transport.combine(multiply(batch, spec, group.rank), handle)()

        replay = GraphPool().capture(lambda: trip(many, StepPlan((16, 16), 16, graph=True)))
        torch.cuda._sleep(1 << 28)  # the host gets to the eager dispatch before the graph starts
        queued, eager = replay(), trip(few, StepPlan((3, 3), 16))
        return is_right(queued, *many, spec), is_right(eager, *few, spec)

    assert on_ranks(2, main, "cuda") == [(True, True)] * 2


def test_deepeps_nvfp4_dispatch_delivers_the_tokens_but_shrinks_them_before_blackwell():
    """Which is why it is refused there. A build that rounds to the nearest code would fail this test."""
    need(backend := TRANSPORTS["deepep_low_latency"])
    if "use_nvfp4" not in inspect.signature(import_module("deep_ep").Buffer.low_latency_dispatch).parameters:
        pytest.skip("this build of DeepEP has no NVFP4 dispatch")

    def main(group):
        spec = TransportSpec(7168, 3, 2, 128, torch.bfloat16, Format.NVFP4, BatchLayout.EXPERT_MAJOR)
        transport, (x, routes) = backend.load()(spec, group), sample(spec, group.rank, 2, 100, group.device)
        batch, handle = transport.dispatch(x, routes, StepPlan((100, 100), 128))()
        out = transport.combine(batch.x.dequantise().bfloat16(), handle)().float()
        exact = x * routes.weights.sum(1, keepdim=True)
        return float((out - exact).norm() / exact.norm()), float((out * exact).sum() / exact.square().sum())

    for error, gain in on_ranks(2, main, "cuda"):
        print(f"error {error:.3f}, gain {gain:.3f}")
        assert error < 0.2 and (gain < 0.95) == bool(backend.lacks(Format.NVFP4))


@pytest.mark.slow
def test_the_benchmark_checks_and_times_both_transports():
    need(TRANSPORTS["nvshmem"], TRANSPORTS["deepep_low_latency"])
    output = subprocess.run([*MORAY, "bench", "all2all", "--json"], stdout=subprocess.PIPE, text=True, check=True)
    result = json.loads(output.stdout.splitlines()[-1])
    print(result)
    assert not result["left_out"] and len(result["ratio"]) == len(result["tokens"])
