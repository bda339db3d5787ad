import argparse
import json
import subprocess
import sys

import numpy as np
import pytest

from moray.cli import eplb
from moray.eplb.files import read_placement, write_trace
from moray.errors import MorayError


def replay(*arguments):
    parser = argparse.ArgumentParser()
    eplb.register(parser.add_subparsers())
    args = parser.parse_args(["eplb", "replay", *map(str, arguments)])
    args.run(args)


@pytest.fixture
def traces(tmp_path):
    """On two ranks, the first is even only with experts 0 and 1 apart, and the second with 2 and 3 apart."""
    for name, load in (("a", [30, 30, 10, 10]), ("b", [0, 0, 0, 80])):
        write_trace(tmp_path / f"{name}.npz", np.tile(load, (6, 1, 1)))
    return tmp_path / "a.npz", tmp_path / "b.npz"


def test_each_window_is_scored_by_the_plan_from_the_one_before(traces, capsys):
    replay(traces[0], "--ranks", 2, "--json")
    result = json.loads(capsys.readouterr().out)
    assert result["windows"] == [
        {"name": "a.npz 1/2", "static_balance": 2 / 3, "balance": 2 / 3, "moved": 0},
        {"name": "a.npz 2/2", "static_balance": 2 / 3, "balance": 1, "moved": 0.5},
    ]
    assert (result["static_balance"], result["balance"], result["slots"]) == (2 / 3, 1, 4)


@pytest.mark.parametrize(("redundant", "last"), [(0, 0.5), (2, 1)])
def test_redundancy_gains_where_one_expert_dominates(traces, capsys, redundant, last):
    replay(*traces, "--ranks", 2, "--redundant", redundant, "--windows", 3, "--json")
    windows = json.loads(capsys.readouterr().out)["windows"]
    assert (len(windows), windows[-1]["balance"], windows[-1]["moved"]) == (6, last, 0)


def test_table_plot_and_saved_placement(traces, tmp_path, capsys):
    saved, image = tmp_path / "p.json", tmp_path / "plot.png"
    replay(traces[0], "--ranks", 2, "--plot", image, "--save-placement", saved)
    assert "balance 0.667 without, 1.000 with" in capsys.readouterr().out
    assert image.read_bytes().startswith(b"\x89PNG")
    assert (read_placement(saved) < 2).sum(-1).tolist() == [[1, 1]]
    replay(traces[0], "--ranks", 2, "--placement", saved, "--json")
    assert json.loads(capsys.readouterr().out)["static_balance"] == 1


def test_only_a_plot_needs_matplotlib_and_its_lack_is_told_before_any_trace_is_read(traces, tmp_path):
    def without_matplotlib(*arguments):
        script = "import sys; sys.modules['matplotlib'] = None; from moray.cli.main import main; main()"
        command = [sys.executable, "-c", script, "eplb", "replay", "--ranks", "2", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert "balance 0.667 without, 1.000 with" in without_matplotlib(traces[0]).stdout
    done = without_matplotlib(tmp_path / "absent.npz", "--plot", tmp_path / "plot.png")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("moray: --plot needs matplotlib: install Moray with its `plot` extra")


def test_files_from_runs_with_and_without_mtp_go_together(traces, tmp_path):
    write_trace(longer := tmp_path / "mtp.npz", np.tile([30, 30, 10, 10], (6, 2, 1)))
    short, long, last = (tmp_path / f"{name}.json" for name in ("short", "long", "last"))
    replay(traces[0], "--ranks", 2, "--save-placement", short)
    replay(traces[0], longer, "--ranks", 2, "--placement", short, "--save-placement", long)
    replay(traces[0], "--ranks", 2, "--placement", long, "--save-placement", last)
    assert read_placement(last).tolist() == read_placement(long).tolist()
    assert [(0 in layer[0]) != (1 in layer[0]) for layer in read_placement(last)] == [True, True]


def test_faults_are_named(traces, tmp_path):
    write_trace(tmp_path / "wide.npz", np.ones((4, 1, 5), int))
    for arguments, message in [
        ([tmp_path / "wide.npz"], "1 layers of 5 experts"),
        (["--windows", 7], "6 samples with load, too few for 7 windows"),
        (["--ranks", 2, "--redundant", 5], "more than a copy"),
        (["--plot", tmp_path / "plot.txt"], "ends in .png"),
        (["--save-placement", traces[0]], "would be overwritten"),
    ]:
        with pytest.raises(MorayError, match=message):
            replay(traces[0], *arguments)
    with pytest.raises(SystemExit):
        replay(traces[0], "--ranks", 0)
