import errno
from contextlib import nullcontext

import numpy as np
import pytest

from moray.eplb.files import read_trace, write_trace
from moray.eplb.recorder import Recorder
from moray.errors import MorayError
from tests.eplb.volumes import FAULTS, broken


def test_a_trace_is_bounded_and_loses_nothing(tmp_path):
    recorder = Recorder(str(tmp_path / "t.npz"), limit=4)
    assert list(tmp_path.iterdir()) == []
    for value in range(1, 11):
        recorder.add(np.array([[value]]))
    assert recorder.trace.ravel().tolist() == [1 + 2 + 3 + 4, 5 + 6 + 7 + 8, 9 + 10]


def test_an_earlier_trace_is_continued(tmp_path):
    write_trace(path := tmp_path / "t.npz", np.array([[[1, 2]]]))
    recorder = Recorder(str(path))
    recorder.add(np.array([[3, 4]]))
    assert recorder.trace.tolist() == [[[1, 2]], [[3, 4]]]
    with pytest.raises(MorayError, match="another model"):
        recorder.check_model(1, 3)


def test_no_other_file_is_overwritten(tmp_path):
    np.savez(tmp_path / "ids.npz", expert_ids=[[[0]]])
    (tmp_path / "notes").write_text("mine")
    for name, message in (("ids.npz", "not a trace that a server"), ("notes", "not a trace"), ("no/t", "cannot write")):
        with pytest.raises(MorayError, match=message):
            Recorder(str(tmp_path / name))


def record(recorder, *load):
    recorder.add(np.array([load]))
    recorder.save()
    recorder.flush()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-30], lambda data: bytes(len(data))])
def test_a_damaged_trace_stops_no_start_and_is_set_aside(tmp_path, caplog, damage):
    write_trace(path := tmp_path / "t.npz", np.array([[[1, 2]]]))
    path.write_bytes(damaged := damage(path.read_bytes()))
    recorder = Recorder(str(path))
    assert list(tmp_path.iterdir()) == [path] and "Starting without the earlier trace" in caplog.text
    record(recorder, 3, 4)
    [aside] = tmp_path.glob("t.npz.damaged-*")
    assert (read_trace(path).tolist(), aside.read_bytes()) == ([[[3, 4]]], damaged) and str(aside) in caplog.text


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_volume_holds_nothing_up_and_loses_no_load_once_it_heals(tmp_path, caplog, fault):
    write_trace(path := tmp_path / "t.npz", np.array([[[1, 2]]]))
    with broken(tmp_path, fault):
        recorder = Recorder(str(path))
        assert FAULTS[fault] in caplog.text
        record(recorder, 3, 4)
    record(recorder, 5, 6)
    record(recorder, 7, 8)
    assert read_trace(path).ravel().tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("fault", [None, errno.EIO])
@pytest.mark.parametrize(
    ("earlier", "load", "both"),
    [
        ([[1, 2]], [[3, 4], [5, 6]], [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]),
        ([[1, 2], [3, 4]], [[5, 6]], [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]),
    ],
)
def test_runs_with_and_without_mtp_continue_one_trace(tmp_path, fault, earlier, load, both):
    write_trace(path := tmp_path / "t.npz", np.array([earlier]))
    with broken(tmp_path, fault) if fault else nullcontext():
        recorder = Recorder(str(path))
    recorder.check_model(len(load), 2)
    recorder.add(np.array(load))
    recorder.save()
    recorder.flush()
    assert read_trace(path).tolist() == both
    with pytest.raises(MorayError, match="another model"):
        Recorder(str(path)).check_model(4, 2)
