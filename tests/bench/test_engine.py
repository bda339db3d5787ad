"""`moray bench engine`, and the check that comes before its times."""

import json
from types import SimpleNamespace

import pytest
import torch

from moray.bench.engine import check_logprobs
from moray.bench.reference import reference_logprobs as streamed_logprobs
from moray.cli.main import main
from moray.config.engine import EngineConfig
from moray.engine.setup.preflight import preflight_here
from moray.errors import MorayError
from tests.checkpoints import oracle, random_prompt, reference_logprobs


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_fp8"])
def test_the_reference_is_transformers(tiny, family):
    sequences, model = [random_prompt(50), random_prompt(9)], oracle(tiny(family))
    resolved = preflight_here(EngineConfig(model=str(tiny(family)), device="cpu"))
    expected = torch.stack([reference_logprobs(model, tokens)[-4:-1] for tokens in sequences])
    torch.testing.assert_close(
        streamed_logprobs(resolved, sequences, 3, torch.device("cpu")), expected, atol=1e-3, rtol=0
    )


def test_an_engine_with_wrong_logprobs_is_not_timed(tiny):
    def generate(prompts, params):
        tokens = list(range(params.max_tokens))
        output = SimpleNamespace(
            token_ids=tokens, logprobs=[{token: SimpleNamespace(logprob=-4.0)} for token in tokens]
        )
        return [SimpleNamespace(outputs=[output])] * len(prompts)

    config = EngineConfig(model=str(tiny("gpt_oss")), device="cpu", max_model_len=20)
    with pytest.raises(MorayError, match="logprobs are off"):
        check_logprobs(SimpleNamespace(generate=generate), config, range(200))


def test_the_command_checks_and_then_times(tiny, capsys):
    flags = ["--device", "cpu", "--workload", "3x20/4", "--kv-cache-memory-bytes", "8M", "--json"]
    main(["bench", "engine", str(tiny("gpt_oss")), *flags])
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert row["tokens_per_s"]["3x20/4"] > 0
    assert row["logprob_error"] < 1e-3
