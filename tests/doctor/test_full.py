"""`moray doctor --full`. One run over the real transports and the broken ones serves most of these tests."""

import io
import json
import subprocess
from contextlib import redirect_stdout
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from moray.actors.cluster.connection import connect
from moray.cli.main import main
from moray.config.engine import EngineConfig
from moray.doctor.facts import local_hardware
from moray.doctor.timing import timed_wire
from moray.doctor.transports import transports_named
from moray.moe.table import ALL_TRANSPORTS, TRANSPORTS
from moray.moe.transports.base import BatchLayout
from moray.quant.tensor import Format
from tests.doctor.standins import PIDS
from tests.server import MORAY

BROKEN = ("Hangs", "Freezes", "Crashes", "Raises", "Wrong")


def doctor(folder, *flags):
    """In this process, so that it uses the running Ray."""
    code, path = 0, folder / "report.json"
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(["doctor", "--full", "--device", "cpu", "--report", str(path), *flags])
        except SystemExit as ended:
            code = ended.code
    report = json.loads(path.read_text())
    return SimpleNamespace(
        code=code,
        printed=printed.getvalue(),
        report=report,
        findings={finding["check"]: finding for finding in report["findings"]},
        transports={outcome["transport"]: outcome for outcome in report["transports"]},
    )


@pytest.fixture(scope="module")
def ray():
    with connect(EngineConfig.parse({"model": "none"})):
        yield


@pytest.fixture(scope="module")
def run(ray, tmp_path_factory):
    folder, naive = tmp_path_factory.mktemp("doctor"), TRANSPORTS["naive"]
    table = {name: replace(naive, name=name, path=f"tests.doctor.standins:{name}") for name in (*BROKEN, "OpensOnce")}
    table["OpensOnce"] = replace(
        table["OpensOnce"],
        maps_peers=True,
        formats=(Format.PLAIN, Format.NVFP4),
        build_check="tests.doctor.standins:lacks_nvfp4",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moray.doctor.transports.ALL_TRANSPORTS", table | ALL_TRANSPORTS)  # the broken ones go first
        for name, value in {PIDS: folder / "pids", "NCCL_DEBUG": "WARN", "NCCL_NET_API_KEY": "hush-1"}.items():
            patch.setenv(name, str(value))
        patch.setenv("HF_TOKEN", "hush-2")
        result = doctor(folder, "--json", "--timeout", "25")
    result.pids = set(map(int, (folder / "pids").read_text().split()))
    return result


@pytest.mark.parametrize(("name", "pairs"), [("naive", 6), ("alltoall", 12)])
def test_sound_transports_pass_and_are_timed_after_broken_ones(run, name, pairs):
    outcome = run.transports[name]
    assert (outcome["result"], len(set(outcome["passed"])), run.findings[name]["level"]) == ("passed", pairs, "ok")
    assert [(one["step"], one["tokens"]) for one in outcome["times"]] == [("decode", 16), ("prefill", 512)]
    assert outcome["timed_wire"]["hidden"] == 7168 and outcome["times_note"] is None


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Hangs", "got least far, and hung while sending tokens"),
        ("Freezes", "froze while sending tokens"),
        ("Crashes", "its process ended: Killed"),
        ("Raises", "OSError: no queue pair"),
        ("Wrong", "uneven: 2 of 2 tokens are off"),
    ],
)
def test_a_broken_transport_fails_and_the_rank_is_named(run, name, words):
    detail = run.findings[name]["detail"]
    assert run.findings[name]["level"] == run.transports[name]["result"] == "failed"
    assert words in detail and "rank 1 (" in detail and "rank 0" not in detail
    assert not run.transports[name]["times"]


def test_the_report_has_the_failed_ranks_own_words(run):
    assert "in go_wrong" in run.transports["Hangs"]["ranks"]["1"]["output"]
    assert "the library's last words" in run.transports["Crashes"]["ranks"]["1"]["output"]
    assert "Traceback" in run.transports["Raises"]["ranks"]["1"]["output"]
    assert list(run.transports["Wrong"]["wrong_answers"]) == ["1"]


def test_every_run_has_fresh_processes_and_none_is_left(run):
    assert len(run.pids) == 2 * (len(BROKEN) + 2)  # OpensOnce is opened for one format, and to be timed
    assert not list(filter(psutil.pid_exists, run.pids))


def test_a_transport_that_maps_its_peers_is_opened_once_in_a_process(run):
    outcome = run.transports["OpensOnce"]
    assert (outcome["result"], len(outcome["passed"]), len(outcome["times"])) == ("passed", 1, 2)
    assert list(outcome["left_out"].values()) == ["this build has no NVFP4"]


def test_transports_that_cannot_run_are_listed_with_the_reason(run):
    for backend in transports_named("auto"):
        if "cpu" not in backend.devices:
            assert run.findings[backend.name]["level"] == "warning"
            assert "it needs GPUs" in run.transports[backend.name]["reason"]


def test_a_failed_run_exits_with_1_and_still_reports_the_machine(run):
    assert run.code == 1
    assert json.loads(run.printed) == {"version": 1, "ok": False, "findings": run.report["findings"]}
    [node] = run.report["nodes"].values()
    assert run.report["versions"]["torch"] == node["facts"]["versions"]["torch"]
    assert run.report["layout"]["ranks_per_node"] == [2]
    assert node["settings"]["NCCL_DEBUG"] == "WARN" and node["settings"]["GLOO_SOCKET_IFNAME"]
    assert "hush" not in json.dumps(run.report)


def test_a_named_transport_runs_alone_on_a_cluster(ray, tmp_path):
    run = doctor(tmp_path, "--ray-address", "auto", "--all2all-backend", "naive")
    assert (run.code, run.report["ok"], list(run.transports)) == (0, True, ["naive"])
    assert run.findings["naive"]["node"] == "cluster"
    assert "ok naive right in 6 pairs" in " ".join(run.printed.split())


def test_a_named_transport_that_cannot_run_fails(ray, tmp_path):
    run = doctor(tmp_path, "--all2all-backend", "nvshmem")
    assert (run.code, run.findings["nvshmem"]["level"]) == (1, "failed")


def test_a_run_that_stops_early_leaves_its_report_under_the_default_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moray.doctor.facts.gather", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["doctor", "--full"])
    [report] = (json.loads(path.read_text()) for path in tmp_path.glob("moray-doctor-*.json"))
    assert not report["ok"] and "ZeroDivisionError" in report["findings"][0]["detail"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--full --report missing/report.json", "cannot write the report to missing/report.json"),
        ("--full --report .", "cannot write the report"),
        ("--report report.json", "--report needs --full"),
        ("--full --gpus-per-rank 2", "--gpus-per-rank"),
        ("--full --gpus-per-rank 0.5 --device cpu", "--gpus-per-rank needs GPUs"),
    ],
)
def test_bad_flags_are_refused_before_any_work(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=words):
        main(["doctor", *flags.split()])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [2, 8, 24, 160])
def test_a_timed_batch_stays_under_a_gibibyte_in_any_group(ranks):
    for backend in transports_named("auto"):
        wire = timed_wire(backend, ranks, "cuda", 60)
        token_major = wire.capacity * (ranks if backend.name == "naive" else min(ranks, wire.top_k))
        rows = wire.expert_major_rows(ranks) if wire.layout is BatchLayout.EXPERT_MAJOR else token_major
        assert rows * wire.hidden * 2 <= 1 << 30 and wire.capacity >= 128 and 4096 % wire.capacity == 0


@pytest.mark.gpu
@pytest.mark.timeout(1200)
def test_two_ranks_on_one_card(tmp_path):
    if torch.cuda.device_count() != 1:
        pytest.skip("needs a machine with one GPU")
    flags = ["--full", "--gpus-per-rank", "0.5", "--timeout", "240", "--report", tmp_path / "report.json"]
    code = subprocess.run([*MORAY, "doctor", *flags], check=False).returncode
    report = json.loads((tmp_path / "report.json").read_text())
    assert code == 0, [outcome for outcome in report["transports"] if outcome["result"] == "failed"]
    usable = [one.name for one in transports_named("auto") if not one.obstacles(local_hardware("cuda", 2))]
    ran = [outcome for outcome in report["transports"] if outcome["result"] == "passed"]
    assert [outcome["transport"] for outcome in ran] == usable
    for outcome in ran:
        assert outcome["graphs"] and "nothing of a link" in outcome["times_note"]
        assert [one["graph"] for one in outcome["times"]] == [False, True] * 2
