import contextlib
import json

import numpy as np
import pytest

from moray.config.eplb import EplbConfig
from moray.eplb.files import read_placement, read_trace, saved_placement, write_placement, write_trace
from moray.errors import MorayError

TABLE = [[[0, 1], [2, -1]], [[2, 0], [1, 0]]]
SAVED = {"format": "moray-placement", "version": 1, "experts": 3, "placement": TABLE}


def test_placement_format(tmp_path):
    path = tmp_path / "p.json"
    write_placement(path, np.array(TABLE))
    assert json.loads(path.read_text()) == SAVED
    assert list(tmp_path.iterdir()) == [path]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(json.dumps(SAVED, indent=1), encoding, newline="\r\n")
        assert read_placement(path).tolist() == TABLE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a saved placement"),
        ({"version": 2}, "version 2, and this Moray reads version 1"),
        ({"experts": "3"}, '"experts" must be a whole number'),
        ({"experts": 4}, "no rank holds expert 3 of layer 0"),
        ({"experts": 2}, "layer 0, rank 1 holds expert 2"),
        ({"placement": [[[0, 0], [1, 2]]]}, "layer 0, rank 0 holds expert 0 twice"),
        ({"placement": [[[0, 1], [2]]]}, "as many slots"),
        ({"placement": [[[0, 1], [2, None]]]}, "whole numbers"),
        ({"placement": []}, "shape"),
    ],
)
def test_bad_placements(tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(SAVED | change))
    with pytest.raises(MorayError, match=rf"p\.json.*{message}"):
        read_placement(tmp_path / "p.json")


def test_starting_from_a_saved_placement(tmp_path):
    write_placement(path := str(tmp_path / "p.json"), np.array(TABLE))
    assert saved_placement(EplbConfig(placement_file=path), 2).tolist() == TABLE
    wider = saved_placement(EplbConfig(placement_file=path, num_redundant_experts=3), 2)
    assert wider[0].tolist() == [[0, 1, -1], [2, -1, -1]]
    with pytest.raises(MorayError, match="on 2 ranks, and the group has 4"):
        saved_placement(EplbConfig(placement_file=path), 4)


def test_trace_format(tmp_path):
    trace = np.arange(24).reshape(2, 3, 4)
    write_trace(path := tmp_path / "any.name", trace)
    with np.load(path) as archive:
        assert archive["version"] == 1 and np.array_equal(archive["load"], trace)
    assert np.array_equal(read_trace(path), trace)


def test_a_trace_of_expert_ids(tmp_path):
    np.savez(path := tmp_path / "t.npz", expert_ids=np.array([[[0, 2], [1, 2]], [[0, 1], [2, 0]]], np.uint8))
    assert read_trace(path).tolist() == [[[1, 0, 1], [0, 1, 1]], [[1, 1, 0], [1, 0, 1]]]
    assert read_trace(path, experts=4).sum(0).tolist() == [[2, 1, 1, 0], [1, 1, 2, 0]]
    with pytest.raises(MorayError, match="routes to expert 2"):
        read_trace(path, experts=2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"version": 2, "load": [[[1]]]}, "version 2"),
        ({"other": [1]}, "neither `load` nor `expert_ids`"),
        ({"load": [[1]]}, "shape"),
        ({"expert_ids": np.zeros((0, 2, 2), int)}, "shape"),
        ({"load": [[[0.5]]]}, "whole numbers"),
        ({"expert_ids": [[[-1]]]}, "whole numbers"),
        ({"expert_ids": [[[2**40]]]}, "routes to expert"),
        ({"load": np.array([[[{}]]], object)}, "not a trace"),
    ],
)
def test_bad_traces(tmp_path, arrays, message):
    np.savez(tmp_path / "t.npz", **arrays)
    with pytest.raises(MorayError, match=rf"t\.npz.*{message}"):
        read_trace(tmp_path / "t.npz")


@pytest.mark.parametrize(("write", "read"), [(write_placement, read_placement), (write_trace, read_trace)])
def test_missing_and_damaged_files(tmp_path, write, read):
    path, value = tmp_path / "file", np.abs(TABLE)
    for unreadable in (path, tmp_path):
        with pytest.raises(MorayError, match="cannot read"):
            read(unreadable)
    for unwritable in (path / "file", tmp_path):
        with pytest.raises(MorayError, match="cannot write"):
            write(unwritable, value)
    write(path, value)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 7):
        path.write_bytes(whole[:length])
        with pytest.raises(MorayError, match="is not a"):
            read(path)


def test_a_flipped_byte_never_changes_a_trace(tmp_path):
    trace = np.arange(24).reshape(2, 3, 4)
    write_trace(path := tmp_path / "t.npz", trace)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        with contextlib.suppress(MorayError):
            assert np.array_equal(read_trace(path), trace)
