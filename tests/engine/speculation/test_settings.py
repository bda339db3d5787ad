"""`--speculative-config`: its spellings, what is refused before loading, and a server that has it."""

import json
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moray.api import build_app
from moray.bench import synth, synth_drafts
from moray.config.engine import EngineConfig
from moray.engine.setup.estimate import estimate
from moray.engine.setup.preflight import preflight_here
from moray.eplb.files import read_placement, read_trace, write_placement, write_trace
from moray.eplb.placement import check_placement
from moray.errors import MorayError
from tests.checkpoints import edit_tensors
from tests.drafters import write_eagle3
from tests.ranks import Engines, request
from tests.server import serve, wait_until

SYNTHETIC = {"method": "mtp", "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
LOPSIDED = np.array([[[0, 1, 2, 3, 4, 5, 6], [7, -1, -1, -1, -1, -1, -1]]] * 2)


def parse(config, model="m", **flags):
    return EngineConfig.parse({"model": str(model), "device": "cpu", "speculative_config": config, **flags})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"method": "qwen3_next_mtp", "rejection_sample_method": "block", "moe_backend": "triton"}, {"method": "mtp"}),
        ({"model": "ngram"}, {"method": "ngram"}),
        ({"model": "a/b", "draft_tensor_parallel_size": 1}, {"method": "eagle3", "model": "a/b"}),
    ],
)
def test_vllms_spellings(theirs, ours):
    assert parse(json.dumps(theirs)).settle(0).speculative_config == parse(ours).speculative_config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "dflash", "model": "a/b"}, "dflash is not supported; use 'ngram', 'mtp' or 'eagle3'"),
        ({"num_speculative_tokens": 2}, "needs a `method`"),
        ({"method": "eagle3"}, "needs a draft checkpoint"),
        ({"method": "mtp", "model": "a/b"}, "reads no other checkpoint"),
        ({"method": "mtp", "prompt_lookup_max": 2}, "are for the method ngram"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "is above"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean --speculative-config.num-speculative-tokens"),
        ({"method": "mtp", "synthetic_acceptance_length": 2}, "together"),
        (SYNTHETIC | {"num_speculative_tokens": 1, "synthetic_acceptance_length": 3}, "yields at most 2"),
    ],
)
def test_settings_that_are_refused(config, message):
    with pytest.raises(MorayError, match=message):
        parse(config)


def test_no_server_takes_synthetic_acceptance(capsys):
    from moray.cli.main import main

    with pytest.raises(MorayError, match="no server takes it"):
        build_app({"model": "m", "speculative_config": SYNTHETIC})
    for command in ["serve", "m"], ["run-batch", "--model", "m", "-i", "in", "-o", "out"]:
        with pytest.raises(SystemExit) as ended:
            main([*command, "-sc", json.dumps(SYNTHETIC)])
        assert "no server takes it" in f"{ended.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("options", "change", "flags", "message"),
    [
        ({"hidden": 128, "vocab": 300}, None, {}, "hidden size is 128, and the model's 256; its vocabulary has 300"),
        ({"taps": None}, None, {}, r"it reads layers \[2, 1, -1\], and the model has 2"),
        ({}, lambda tensors: tensors.pop("fc.weight"), {}, "lacks the tensor fc.weight"),
        ({}, lambda tensors: tensors["d2t"].add_(99), {}, "d2t names tokens outside"),
        ({"norm_before_fc": True}, "norm_before_fc", {}, "does not explain.*input_norm"),
        ({}, None, {"enable_dbo": True}, "cannot be combined with --enable-dbo"),
    ],
)
def test_a_draft_checkpoint_that_does_not_fit_is_refused(tiny, tmp_path, options, change, flags, message):
    draft = write_eagle3(tmp_path, **{"hidden": 256} | options)
    if callable(change):
        edit_tensors(draft, change)
    elif change:
        (draft / "config.json").write_text((draft / "config.json").read_text().replace(change, "other"))
    with pytest.raises(MorayError, match=message):
        preflight_here(parse({"model": str(draft)}, tiny("qwen3"), **flags))


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3", {"method": "mtp"}, "mtp is not supported with model_type 'qwen3_moe'"),
        ("deepseek", {"method": "mtp"}, "has no model.layers.3.hnorm.weight"),
        ("qwen3", None, "not of an EAGLE-3 draft checkpoint"),
    ],
)
def test_so_is_a_model_without_a_drafter(tiny, family, config, message):
    with pytest.raises(MorayError, match=message):
        preflight_here(parse(config or {"model": str(tiny("granite"))}, tiny(family)))


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_dry_run_counts_the_draft_model(drafted, method):
    folder, config = drafted(method, "deepseek")
    plain, more = (estimate(parse(given, folder).settle(0), 1 << 30) for given in ({}, config))
    assert more.dense > plain.dense and more.kv_tokens < 0.99 * plain.kv_tokens
    assert more.experts == plain.experts * (1.5 if method == "mtp" else 1)


def test_a_dry_run_counts_the_backlog_once(drafted, monkeypatch):
    folder, config = drafted("eagle3", "deepseek")
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]

    def kv_cache(rows):
        monkeypatch.setattr("moray.engine.setup.drafts.BACKLOG_ROWS", rows)
        return estimate(parse(config, folder, dtype="float32").settle(0), 1 << 30).kv_cache

    assert kv_cache(0) - kv_cache(100) == 100 * 2 * hidden * 4  # a row has the states of two layers


def test_a_placement_serves_with_and_without_the_prediction_layer(drafted):
    folder, config = drafted("mtp", "deepseek")
    plain, more = (preflight_here(parse(given, folder, data_parallel_size=2)) for given in ({}, config))
    longer = check_placement(more.placement(LOPSIDED), 8)
    assert longer.tolist() == [*LOPSIDED.tolist(), [[0, 1, 2, 3, -1, -1, -1], [4, 5, 6, 7, -1, -1, -1]]]
    assert plain.placement(longer).tolist() == LOPSIDED.tolist()
    for resolved, table in (plain, LOPSIDED[:1]), (more, np.tile(LOPSIDED, (2, 1, 1))):
        with pytest.raises(MorayError, match=f"is for {len(table)} layers"):
            resolved.placement(table)


def test_a_server_counts_its_drafts_and_balances_the_prediction_layer(drafted, tmp_path):
    """Its placement and its trace are from a run without that layer."""
    folder, _ = drafted("mtp", "deepseek")
    sampling = {"temperature": 20, "max_tokens": 30}
    with Engines(folder, deterministic=True) as engines:
        expected = [result.tokens for result in engines.generate([request([1, 2], seed=s, **sampling) for s in (5, 6)])]
    write_placement(tmp_path / "start.json", LOPSIDED)
    write_trace(trace := tmp_path / "trace.npz", earlier := np.arange(16).reshape(1, 2, 8))
    (kept := tmp_path / "kept").mkdir()
    flags = ["-dp", 2, "--kv-cache-memory-bytes", 1 << 25, "--deterministic", "--enable-eplb"]
    flags += ["--eplb-config.placement-file", tmp_path / "start.json", "--spec-method", "mtp", "--spec-tokens", 2]
    flags += ["--eplb-config.trace-file", trace, "--eplb-config.placement-dir", kept]
    with serve(folder, *flags) as server:

        def choices(**fields):
            body = {"model": server.model, "prompt": [1, 2], "seed": 5, "ignore_eos": True, "return_token_ids": True}
            return server.request("/v1/completions", body | sampling | fields)["choices"]

        def counted():
            with urllib.request.urlopen(server.url + "/metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
            sums = {family.name: sum(sample.value for sample in family.samples) for family in families}
            names = ["drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"]
            return [sums[f"moray_spec_decode_num_{name}"] for name in names]

        def placement():
            return server.request("/moray/status")["groups"][0]["eplb"]["placement"]

        first = choices(n=2)
        assert [choice["token_ids"] for choice in first] == expected
        wait_until(lambda: (now := counted())[0] + now[2] >= 2 * 28)
        drafts, tokens, accepted, by_position = counted()
        assert drafts < accepted == by_position <= tokens <= 2 * drafts

        before = placement()
        server.request("/moray/rebalance", {})
        assert before[:2] == LOPSIDED.tolist() and placement()[2] != before[2]
        text = first[0]["text"]
        stop = next(letter for letter in text[8:] if letter.isascii())
        assert choices(stop=stop)[0]["text"] == text[: text.index(stop)]
        assert choices()[0]["token_ids"] == expected[0]
        wait_until(lambda: [read_placement(path).tolist() for path in kept.glob("placement-*")] == [placement()])
        wait_until(lambda: len(read_trace(trace)) > 1)
    recorded = read_trace(trace)
    assert recorded[0].tolist() == [*earlier[0].tolist(), [0] * 8] and recorded[1:, 2].any()


@pytest.mark.parametrize("model", ["gpt-oss-20b", "qwen3.5-35b-a3b"])
def test_the_synthetic_drafters_fit_their_targets(monkeypatch, tmp_path, model):
    small = {"hidden_size": 128, "vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    if model == "gpt-oss-20b":
        small |= {"intermediate_size": 128, "num_local_experts": 4}
    else:
        small |= {
            "num_experts": 8,
            "moe_intermediate_size": 128,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
        }
    monkeypatch.setitem(synth.MODELS, model, synth.MODELS[model] | small)
    synth.write_checkpoint(model, target := tmp_path / "target", "fp8", 4)
    config = json.loads((target / "config.json").read_text())
    if model == "gpt-oss-20b":
        synth_drafts.write_eagle3(config, tmp_path / "draft")
        assert preflight_here(parse({"model": str(tmp_path / "draft")}, target)).drafter.spec.hidden == 128
    else:
        synth_drafts.add_mtp(config, target)
        plain, more = (preflight_here(parse(given, target)) for given in ({}, {"method": "mtp"}))
        assert more.num_moe_layers == plain.num_moe_layers + 1 and more.drafter.spec.experts.weights == "fp8_block"
