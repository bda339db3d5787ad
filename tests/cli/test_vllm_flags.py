"""vLLM's flags and values: on the command line, in the config file, and as a dict."""

import argparse
import shlex
from operator import attrgetter

import pytest
import yaml

from moray.cli.flags import add_flags, parse, read_config
from moray.config import vllm
from moray.config.engine import EngineConfig
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from tests.cli.test_flags import clean_environment, read  # noqa: F401

PLAIN = "These vLLM flags have no effect in Moray: "


def read_line(line):
    return read(*shlex.split(line))


def refusals(call, *arguments):
    with pytest.raises(MorayError) as error:
        call(*arguments)
    lines = str(error.value).split("\n  ")
    return lines[1:] or lines


@pytest.mark.parametrize(
    ("words", "listed"),
    [
        ("--async-scheduling", "--async-scheduling"),
        ("--no-async-scheduling", "--no-async-scheduling"),
        ("--Block_Size 64", "--block-size"),
        ("--block-size=32 --stream-interval 10 --swap-space 0.5", "--block-size, --stream-interval, --swap-space"),
        ("-O3", "--optimization-level"),
        ("-O 2", "--optimization-level"),
        ("-O=1", "--optimization-level"),
        ("-cc 3", "--compilation-config"),
        ("""-cc '{"cudagraph_mode": "PIECEWISE", "pass_config": {"a": true}}'""", "--compilation-config"),
        ("-cc.pass_config.a=True --compilation-config.mode 3 -cc.custom_ops+ +a,b", "--compilation-config"),
        ("--cudagraph-capture-sizes 1 2 4 --max-cudagraph-capture-size 1K", None),
        ("--attention-backend FLASHINFER -ac.use_trtllm_attention=0", "--attention-backend, --attention-config"),
        ("-pp 1 -dcp 1 -n 1", "--pipeline-parallel-size, --decode-context-parallel-size, --nnodes"),
        ("--cpu-offload-gb 0.0 --no-enable-lora", "--cpu-offload-gb, --no-enable-lora"),
        ("--distributed-executor-backend MP --enable-chunked-prefill", None),
        ("--disable-log-requests --no-enable-log-requests --enable-request-id-headers", None),
        ("""--limit-mm-per-prompt '{"image": 0}' --limit-mm-per-prompt.video 0""", "--limit-mm-per-prompt"),
        ("--structured-outputs-config.backend xgrammar", "--structured-outputs-config"),
        ("""--eplb-config '{"communicator": "nixl"}'""", "--eplb-config.communicator"),
        ("""--allowed-methods '["*"]'""", "--allowed-methods"),
        ("--load-format runai_streamer", "--load-format runai_streamer"),
        ("--moe-backend deep_gemm", "--moe-backend deep_gemm"),
        ("-q modelopt_fp4", "--quantization modelopt_fp4"),
    ],
)
def test_a_harmless_flag_changes_nothing_and_is_listed(caplog, words, listed):
    assert read_line(f"m {words}").model_dump() == ServeConfig(model="m").model_dump()
    listed = listed or ", ".join(word for word in words.split() if word.startswith("--"))
    assert caplog.messages == [PLAIN + listed]


@pytest.mark.parametrize("words", ["--async-scheduling", "--block-size 16", "-O3", "-cc.mode 3", "-pp=1", "-ep"])
def test_the_model_may_follow_a_vllm_flag(words):
    assert read_line(f"{words} org/M_x").model == "org/M_x"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-ep -TP 2 -q FP8 -asc 2", "--tensor-parallel-size 2 --quantization fp8 --api-server-count 2"),
        ("--kv-cache-dtype FP8_E4M3", "--kv-cache-dtype fp8"),
        ("--kv-cache-dtype BFloat16", "--dtype bfloat16"),
        ("--DTYPE Float", "--dtype float32"),
        ("--tool-call-parser Hermes --device CPU", "--tool-call-parser hermes --device cpu"),
        ("--all2all-backend AllGather_ReduceScatter", "--all2all-backend naive"),
        ("--max-model-len auto", ""),
        ("--max-model-len -1", ""),
        ("--max-logprobs -1", "--max-logprobs 2G"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization 0.5"),
        ("--kv-cache-memory=1t", "--kv-cache-memory-bytes 1000g"),
        ("--kv-cache-memory 2G --kv-cache-memory 1G --kv-cache-memory-bytes 1G", "--kv-cache-memory-bytes 1G"),
        ("--num-redundant-experts 4", "--eplb-config.num-redundant-experts 4"),
        ("--eplb-log-balancedness", "--eplb-config.log-balancedness"),
        ("""--structured-outputs-config '{"reasoning_parser": "qwen3"}'""", "--reasoning-parser qwen3"),
        ("--kernel-config.moe_backend flashinfer_trtllm", "--moe-backend flashinfer_trtllm"),
        ("-O0", "--enforce-eager"),
        ("-cc.cudagraph_mode=NONE", "--enforce-eager"),
        ("--speculative-config {} --root-path= --hf-overrides null", ""),
        (
            """--default-chat-template-kwargs.enable_Thinking False --default-chat-template-kwargs '{"a-b": "c"}'""",
            """--default-chat-template-kwargs '{"a-b": "c", "enable_Thinking": false}'""",
        ),
    ],
)
def test_vllms_spelling_means_ours_and_is_not_listed(caplog, theirs, ours):
    assert read_line(f"m {theirs}").model_dump() == read_line(f"m {ours}").model_dump()
    assert caplog.messages == []


def test_a_commands_own_short_flag_is_not_vllms():
    parser = argparse.ArgumentParser()
    add_flags(parser, EngineConfig)
    parser.add_argument("-o")
    arguments = parse(parser, ["m", "-o", "Out.jsonl", "-O0"])
    assert (arguments.o, read_config(arguments, EngineConfig).enforce_eager) == ("Out.jsonl", True)


def test_the_case_of_names_and_keys_is_kept():
    config = read_line("Org/M --Served-Model-Name Big_One --API-KEY=aB_c --revision V1")
    assert (config.model, config.served_model_name, config.revision) == ("Org/M", ["Big_One"], "V1")
    assert config.api_key[0].get_secret_value() == "aB_c"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-pp 2", "--pipeline-parallel-size 2: Moray lacks pipeline parallelism"),
        ("--enable-lora", "--enable-lora: Moray lacks LoRA"),
        ("--lora-modules a=b c=d", "--lora-modules: Moray lacks LoRA"),
        ("""-sc '{"method": "mtp", "quantization": "fp8"}'""", "--speculative-config.quantization: Moray lacks this"),
        ("--speculative-config.method medusa", "--speculative-config.method: medusa is not supported"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: fp8_e5m2 is not supported; use 'auto' or 'fp8'"),
        ("--dtype half", "--dtype: half is not supported"),
        ("--kv-cache-dtype bfloat16 --dtype float", "--kv-cache-dtype bfloat16 needs --dtype bfloat16"),
        ("-q bitsandbytes", "--quantization: bitsandbytes is not supported"),
        ("--moe-backend marlin", "--moe-backend: marlin is not supported"),
        ("--load-format mistral", "--load-format: mistral is not supported"),
        ("--no-enable-chunked-prefill", "--no-enable-chunked-prefill: prompts always run in chunks"),
        ("--no-enable-elastic-ep", "--no-enable-elastic-ep: /scale_elastic_ep is always served"),
        ("--no-enable-prompt-tokens-details", "--no-enable-prompt-tokens-details: `usage` always has"),
        ("--no-enable-fault-tolerance", "--no-enable-fault-tolerance: a lost rank is always replaced"),
        ("--no-enable-request-id-headers", "--no-enable-request-id-headers: every response has"),
        ("--kv-cache-memory 1G --kv-cache-memory-bytes 2G", "--kv-cache-memory-bytes is given twice, also as --kv-"),
        ("--eplb-config.window_size 5 --eplb-window-size 7", "--eplb-config.window-size is given twice, also as"),
        ("""--eplb-window-size 7 --eplb-config '{"window_size": 5}'""", "--eplb-config.window-size is given twice"),
        ("--eplb-config.log-balancedness --no-eplb-log-balancedness", "--eplb-config.log-balancedness is given twice"),
        ("--moe-backend auto --kernel-config.moe_backend flashinfer_trtllm", "--moe-backend is given twice, also as"),
        ("--logprobs-mode processed_logits", "--logprobs-mode processed_logits: logprobs are always"),
        ("--override-generation-config.temperature 0", "--override-generation-config: set it in each request"),
        ("--rope-theta 1", "--rope-theta: use --hf-overrides"),
        ("-ac.use_non_causal true", "--attention-config.use-non-causal true: attention is always causal"),
        ("--structured-outputs-config.disable_any_whitespace=true", "--structured-outputs-config.disable-any-white"),
        ("--limit-mm-per-prompt.image 4", "--limit-mm-per-prompt.image 4: Moray lacks images"),
        ("--num-gpu-blocks-override 100 --block-size 64", "--num-gpu-blocks-override: use --kv-cache-memory-bytes"),
        ("--collect-detailed-traces all", "--collect-detailed-traces: Moray lacks these kinds of trace"),
        ("--enable-log-requests", "--enable-log-requests: prompts and replies are never logged"),
        ("--log-config-file a.json", "--log-config-file: use --log-level"),
        ("--headless", "--headless: start one server"),
        ("--block-size 0", "--block-size 0: Input should be greater than 0"),
        ("--block-size", "--block-size needs a value"),
        ("--no-block-size", "--no-block-size is not a setting"),
        ("-cc {mode", "--compilation-config is not valid JSON"),
        ("--async-schedulin", "--async-schedulin is not a setting (did you mean --async-scheduling?)"),
    ],
)
def test_a_flag_whose_meaning_moray_cannot_give_is_refused(caplog, words, message):
    (line,) = refusals(read_line, f"m {words}")
    assert line.startswith(message)
    assert caplog.messages == []


def test_all_refusals_come_at_once_and_hold_no_secret(tmp_path):
    (path := tmp_path / "v.yaml").write_text("enable-lora: true\nprot: 1\nblock-size: 32\nmax-num-seqs: 0\n")
    lines = refusals(read_line, f"m --config {path} -pp 2 --hf-token SECRET --dtype half --bogus SECRET -O3")
    assert sorted(line.replace(str(path), "FILE").partition(" ")[0].rstrip(":") for line in lines) == [
        "--bogus", "--dtype", "--hf-token", "--pipeline-parallel-size", "FILE", "FILE", "FILE",
    ]  # fmt: skip
    assert "SECRET" not in "".join(lines)


def test_a_flag_overrides_the_file_before_either_is_judged(tmp_path):
    (path := tmp_path / "v.yaml").write_text("pp: 2\nmax-model-len: 4k\nenable-lora: yes\noptimization-level: 0\n")
    config = read_line(f"m --config {path} -pp 1 --max-model-len auto --no-enable-lora -O2")
    assert (config.max_model_len, config.enforce_eager) == (None, False)


SAVED = {
    "model": "m",
    "KV-Cache-Dtype": "FP8_e4m3",
    "max_model_len": "auto",
    "ep": True,
    "async-scheduling": True,
    "no-enable-log-requests": True,
    "enable-lora": False,
    "block-size": 64,
    "cudagraph-capture-sizes": [1, 2],
    "compilation-config": {"cudagraph_mode": "NONE", "pass_config": {"a": True}},
    "attention-config.backend": "FLASH_ATTN",
    "speculative-config": None,
    "middleware": [],
}


def test_a_file_and_a_dict_read_alike(tmp_path, caplog):
    (path := tmp_path / "v.yaml").write_text(yaml.safe_dump(SAVED, sort_keys=False))
    expected = ServeConfig(model="m", kv_cache_dtype="fp8", enforce_eager=True).model_dump()
    assert read("--config", path).model_dump() == ServeConfig.parse(SAVED).model_dump() == expected
    listed = (
        "--async-scheduling, --no-enable-log-requests, --no-enable-lora, --block-size, --cudagraph-capture-sizes, "
        "--compilation-config, --attention-config"
    )
    assert caplog.messages == [PLAIN + listed] * 2


def test_a_dict_gets_all_its_refusals_and_is_left_unchanged():
    assert len(refusals(EngineConfig.parse, {"model": "m", "n": 1, "pipeline_parallel_size": 2, "dtype": "half"})) == 3
    kwargs = {"a": 1}
    layer = {"model": "m", "default_chat_template_kwargs": kwargs, "default_chat_template_kwargs.b": 2}
    assert (ServeConfig.parse(layer).default_chat_template_kwargs, kwargs) == ({"a": 1, "b": 2}, {"a": 1})


def test_the_tables_agree_with_each_other_and_with_the_settings():
    tables = vllm.TUNING, vllm.ALREADY_SO, vllm.LOGGING, vllm.ELSEWHERE, vllm.LACKING, vllm.RENAMED
    names = [name for table in tables for name in table]
    assert len(names) == len(set(names))
    assert not {name.removesuffix(".*") for name in names} & ServeConfig.model_fields.keys()
    assert all(name in ServeConfig.model_fields or vllm.find_rule(name) for name in vllm.SHORT.values())
    assert all(rule.reason for rule in vllm.RULES.values() if rule.accepts is None)
    for table in (vllm.SYNONYMS, vllm.SUBSTITUTES):
        for name, values in table.items():
            for theirs, ours in values.items():
                assert attrgetter(name)(ServeConfig.parse({"model": "m", name: theirs})) == ours
