import numpy as np
import pytest

from moray.eplb.files import write_trace
from moray.eplb.recorder import Recorder
from moray.errors import MorayError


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
