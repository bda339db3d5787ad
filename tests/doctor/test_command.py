"""`moray doctor` on this machine. tests/deploy runs it on clusters."""

import json
import subprocess

import pytest
import torch

from moray.cli.main import main
from tests.server import MORAY


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_a_failure_is_shown_with_its_fix_and_exits_with_1(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--device", "cuda"])
    assert ended.value.code == 1
    assert "failed GPUs there is no /dev/nvidia0 Fix: Install" in " ".join(capsys.readouterr().out.split())


def test_a_healthy_machine_passes_with_a_real_all2all():
    report = json.loads(subprocess.check_output([*MORAY, "doctor", "--device", "cpu", "--json"]))
    [libraries] = [finding for finding in report["findings"] if finding["check"] == "libraries"]
    assert report["ok"] and f"torch {torch.__version__.partition('+')[0]}" in libraries["detail"]
    assert report["findings"][-1]["detail"].startswith("2 ranks on 1 node over Gloo")


@pytest.mark.parametrize("flag", ["--device", "--all2all-backend", "--timeout"])
def test_bad_values_are_named(flag):
    with pytest.raises(SystemExit, match=flag):
        main(["doctor", flag, "0"])
