"""Large models at full width in their published formats, cut to a few layers, on one GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from filelock import FileLock

from moray.moe.table import TRANSPORTS
from moray.quant.tensor import Format
from tests.checkpoints import assert_errors_within, random_prompt
from tests.hardware import need
from tests.models import cut
from tests.ranks import Engines, request
from tests.server import serve

pytestmark = pytest.mark.gpu
FLAGS = (
    "--device cuda -dp 2 --gpus-per-rank 0.5 --skip-tokenizer-init --max-model-len 1024 --max-num-seqs 4 "
    "--max-num-batched-tokens 128 --all2all-max-tokens 64 --kv-cache-memory-bytes 268435456"
)
DEVICE, NEW_TOKENS, SPARSE_ATTENTION = "cuda", 32, "hopper_sparse"


@pytest.fixture
def checkpoint(tmp_path_factory, request):
    """Written once for all of xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if hasattr(request.config, "workerinput") else root

    def write(config):
        name = config["model_type"] + "-fp8" * ("quantization_config" in config)
        with FileLock(root / f"{name}.lock"):
            if not ((folder := root / name) / "config.json").exists():
                folder.mkdir()
                cut.write(folder, config)
                torch.cuda.empty_cache()
        return folder

    return write


@pytest.mark.parametrize(
    ("config", "transport", "flag", "wire", "activations"),
    [
        pytest.param(cut.R1, "deepep_low_latency", "bf16", Format.PLAIN, Format.PLAIN, id="r1-deepep"),
        pytest.param(cut.R1, "nvshmem", "nvfp4", Format.NVFP4, Format.PLAIN, id="r1-nvshmem"),
        pytest.param(cut.SCOUT, "nvshmem", "fp8", Format.FP8_ROW, Format.FP8_ROW, id="scout-nvshmem"),
    ],
)
def test_agrees_with_the_reference(checkpoint, config, transport, flag, wire, activations):
    """The tolerance is how far the reference strays from float32 when it runs in bfloat16 and these formats."""
    need(TRANSPORTS[transport])
    folder = checkpoint(config)
    with serve(folder, *FLAGS.split(), "--all2all-backend", transport, "--dispatch-format", flag) as server:

        def ask(length):
            prompt = random_prompt(length, vocab=cut.VOCAB)
            choice = server.complete(prompt, max_tokens=NEW_TOKENS, logprobs=0)
            return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(8) as pool:
            sequences, logprobs = zip(*pool.map(ask, [1, 2, 5, 17, 33, 64, 100, 150]), strict=True)
        (group,) = server.request("/moray/status")["groups"]
    chosen = {"transport": transport, "dispatch_format": wire, "activation_format": activations, "restarts": 0}
    assert group.items() >= chosen.items()

    reference = cut.Reference(folder, config, DEVICE)
    exact, skipped = reference.logprobs(sequences, NEW_TOKENS), reference.logprobs(sequences, NEW_TOKENS, None)
    reference.to_bfloat16()
    reference.round_dense_inputs(activations, within="shared_expert")  # Scout's is in FP8, as its routed ones are
    rounded = reference.logprobs(sequences, NEW_TOKENS, (wire, activations))
    errors, unrouted = (torch.tensor(logprobs).flatten() - exact).abs(), (skipped - exact).abs().median()
    print(f"{group['graphs']} graphs; without routed experts the median error would be {unrouted:.3f}")
    assert_errors_within(errors, (rounded - exact).abs())
    assert unrouted > 4 * errors.median(), "the experts matter too little to this model for the test to see them"


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_r1_in_block_fp8_with_chunked_prompts_and_prefix_hits(checkpoint, kv_cache_dtype):
    """Both forms of attention, in graphs and outside, and dense layers on FP8 activations."""
    folder, long = checkpoint(cut.R1_FP8), random_prompt(2300, vocab=cut.VOCAB)
    first = [random_prompt(length, vocab=cut.VOCAB) for length in (5, 40, 300)] + [long]
    second = [long[:kept] + random_prompt(new, vocab=cut.VOCAB) for kept, new in ((2048, 7), (800, 400), (64, 90))]
    flags = {"max_num_seqs": 8, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 1 << 28}
    with Engines(folder, device=DEVICE, kv_cache_dtype=kv_cache_dtype, **flags) as engines:
        assert engines.info.summary["attention"] == "hopper_mla"
        results = [
            result
            for prompts in (first, second)
            for result in engines.generate([request(prompt, 2 * NEW_TOKENS, temperature=1) for prompt in prompts])
        ]
    assert [result[0].cached_tokens for result in results[4:]] == [2048, 800, 64]
    sequences = [prompt + result.tokens for prompt, result in zip(first + second, results, strict=True)]

    def score(sequences, *formats):
        return torch.cat([reference.logprobs([tokens], 2 * NEW_TOKENS, *formats) for tokens in sequences])

    reference = cut.Reference(folder, cut.R1_FP8, DEVICE)
    exact, forgetful = score(sequences), score([tokens[-2 * NEW_TOKENS - 3 :] for tokens in sequences])
    reference.to_bfloat16()
    reference.round_dense_inputs(Format.FP8_GROUP)
    if kv_cache_dtype == "fp8":
        reference.round_latents()
    rounded = score(sequences, (Format.FP8_GROUP, Format.FP8_GROUP))
    errors = (torch.tensor([result.logprobs for result in results]).flatten() - exact).abs()
    print(f"without the context the median error would be {(forgetful - exact).abs().median():.3f}")
    assert_errors_within(errors, (rounded - exact).abs())
    assert (forgetful - exact).abs().median() > 4 * errors.median(), "attention matters too little for this test"


@pytest.mark.parametrize(
    ("config", "flag", "activations"),
    [
        pytest.param(cut.GLM5_FP8, "fp8", Format.FP8_GROUP, id="glm5-fp8"),
        pytest.param(cut.V32_FP8, "fp8", Format.FP8_GROUP, id="v32-fp8"),
        pytest.param(cut.GLM5, "bf16", Format.PLAIN, id="glm5-nvfp4"),
        pytest.param(cut.V32, "bf16", Format.PLAIN, id="v32-nvfp4"),
    ],
)
def test_sparse_attention_on_two_ranks(checkpoint, config, flag, activations):
    """Prompts end before the top-k, decode across it, and end well past it."""
    transport, top_k, new = "deepep_low_latency", config["index_topk"], 3 * NEW_TOKENS
    need(TRANSPORTS[transport])
    folder, lengths = checkpoint(config), [70, top_k - 20, top_k * 7 // 4, top_k * 3 // 2]
    flags = [*FLAGS.split(), "--max-model-len", "4096", "--max-num-batched-tokens", "512"]
    with serve(folder, *flags, "--all2all-backend", transport, "--dispatch-format", flag) as server:

        def ask(length):
            prompt = random_prompt(length, vocab=cut.VOCAB)
            choice = server.complete(prompt, max_tokens=new, logprobs=0, temperature=1, ignore_eos=True)
            return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(len(lengths)) as pool:
            sequences, logprobs = zip(*pool.map(ask, lengths), strict=True)
        (group,) = server.request("/moray/status")["groups"]
    chosen = {"transport": transport, "dispatch_format": activations, "activation_format": activations, "restarts": 0}
    assert group.items() >= chosen.items() and group["attention"] == SPARSE_ATTENTION

    def score(sequences, *formats):
        return torch.stack([reference.logprobs([tokens], new, *formats) for tokens in sequences])

    reference = cut.Reference(folder, config, DEVICE)
    exact = score(sequences)
    reference.choose_at_most(2 * top_k)
    dense = (score(sequences[2:]) - exact[2:]).abs().median()
    reference.choose_at_most(top_k)
    reference.to_bfloat16()
    reference.round_dense_inputs(activations)
    errors, theirs = (torch.tensor(logprobs) - exact).abs(), (score(sequences, (activations,) * 2) - exact).abs()
    print(f"median error by prompt: ours {errors.median(1).values.tolist()}, theirs {theirs.median(1).values.tolist()}")
    print(f"{group['graphs']} graphs; dense attention would err by {dense:.3f} on the last two")
    assert_errors_within(errors.flatten(), theirs.flatten())
    allowed = 1.5 * theirs[2:].median()
    assert errors[2:].median() <= allowed
    assert dense > allowed, "the choice matters too little to this model for the test to see it"
