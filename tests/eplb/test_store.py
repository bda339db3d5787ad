"""A placement that is kept from one deployment to the next."""

import numpy as np
import pytest

from moray.config.engine import EngineConfig
from moray.eplb.files import write_placement
from moray.eplb.placement import initial_placement
from moray.eplb.store import PlacementStore
from moray.eplb.volume import VolumeError
from moray.errors import MorayError
from moray.messages.pin import ModelPin
from tests.eplb.volumes import FAULTS, broken
from tests.server import wait_until

TABLE = np.array([[[3, 0], [1, 2]]])


def store(folder, model="model", checksum=1, overrides=None, **eplb):
    config = EngineConfig(model=model, data_parallel_size=2, eplb_config=eplb, hf_overrides=overrides or {}).settle(0)
    return PlacementStore(str(folder), config, ModelPin(files={"config.json": checksum}))


def keep(store, table=TABLE):
    store.keep(table)
    store.flush()


def test_only_the_same_deployment_gets_it_back(tmp_path):
    keep(store(tmp_path))
    assert store(tmp_path).recall(2).tolist() == TABLE.tolist()
    assert store(tmp_path).recall(4) is None
    write_placement(start := str(tmp_path / "start.json"), initial_placement(1, 4, 2))
    for change in ({"model": "other"}, {"checksum": 2}, {"num_redundant_experts": 2}, {"placement_file": start}):
        assert store(tmp_path, **change).recall(2) is None
    assert store(tmp_path, overrides={"num_hidden_layers": 2}).recall(2) is None


def test_a_run_without_mtp_leaves_that_layer_in_the_file(tmp_path):
    keep(store(tmp_path), np.array([[[0, 1], [2, 3]], [[2, 0], [3, 1]]]))
    plain = store(tmp_path)
    plain.recall(2)
    keep(plain, np.array([[[3, 0, 1], [1, 2, -1]]]))
    assert store(tmp_path).recall(2).tolist() == [[[3, 0, 1], [1, 2, -1]], [[2, 0, -1], [3, 1, -1]]]


def test_a_damaged_file_is_named_and_replaced(tmp_path, caplog):
    keep(store(tmp_path))
    [path] = tmp_path.iterdir()
    path.write_text("{")
    again = store(tmp_path)
    assert again.recall(2) is None and f"{path} is not a saved placement" in caplog.text
    keep(again)
    assert store(tmp_path).recall(2).tolist() == TABLE.tolist()


def test_a_file_for_another_size_of_group_is_passed_over(tmp_path, caplog):
    keep(store(tmp_path))
    [path] = tmp_path.iterdir()
    write_placement(path, initial_placement(1, 4, 4))
    assert store(tmp_path).recall(2) is None and "on 4 ranks, and the group has 2" in caplog.text


def test_a_missing_folder_fails_a_start_and_not_a_running_server(tmp_path, caplog):
    folder = tmp_path / "state"
    with pytest.raises(MorayError, match="cannot write"):
        store(folder)
    folder.mkdir()
    running = store(folder)
    folder.rmdir()
    keep(running)
    keep(running)
    assert caplog.text.count("cannot write") == 1
    folder.mkdir()
    keep(running)
    assert store(folder).recall(2).tolist() == TABLE.tolist()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_volume_holds_nothing_up_and_gets_the_newest_table_once_it_heals(tmp_path, caplog, fault):
    keep(store(tmp_path))
    with broken(tmp_path, fault):
        running = store(tmp_path)
        assert running.recall(2) is None
        caplog.clear()
        for table in (TABLE, TABLE, TABLE[:, ::-1]):
            keep(running, table)
        wait_until(lambda: caplog.text)
        assert len(caplog.messages) == 1 and FAULTS[fault] in caplog.text
    keep(running, TABLE[:, ::-1])
    assert store(tmp_path).recall(2).tolist() == TABLE[:, ::-1].tolist()


def test_a_placement_that_could_not_be_read_is_replaced_only_by_a_rebalanced_one(tmp_path, monkeypatch):
    def keep(deployment, table):
        deployment.keep(table)
        deployment.flush()
        return store(tmp_path).recall(2)

    def unreadable(path):
        raise VolumeError("cannot read it")

    keep(store(tmp_path), TABLE)
    second, even = store(tmp_path), np.array([[[0, 1], [2, 3]]])
    with monkeypatch.context() as patch:
        patch.setattr("moray.eplb.store.exists", unreadable)
        assert second.recall(2) is None
    assert np.array_equal(keep(second, even), TABLE)
    assert np.array_equal(keep(second, even[:, ::-1]), even[:, ::-1])
