"""`moray doctor --full` over four nodes of one machine, two of which pretend to have GPUs."""

import json
from contextlib import ExitStack, closing

import pytest
import ray

from moray.actors.doctor import Examiners
from moray.cli.main import main
from moray.doctor.report import DoctorReport
from tests.faults.nodes import Worker, two_nodes


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes(), ExitStack() as cleanup:
        for address, gpus in (("127.0.0.3", 2), ("127.0.0.4", 1)):
            worker = Worker(address, num_gpus=gpus)
            worker.start()
            cleanup.callback(worker.kill)
        yield


def test_every_node_gets_a_rank(tmp_path):
    flags = ["--ray-address", "auto", "--device", "cpu", "--all2all-backend", "alltoall"]
    main(["doctor", "--full", "--report", str(tmp_path / "report.json"), *flags])
    report = json.loads((tmp_path / "report.json").read_text())
    [outcome] = report["transports"]
    assert report["layout"]["ranks_per_node"] == [1] * len(report["nodes"]) == [1, 1, 1, 1]
    assert (outcome["result"], len(outcome["passed"]), len(outcome["times"])) == ("passed", 12, 2)


def test_ranks_on_gpus_are_in_the_servers_order():
    with closing(Examiners(120)) as examiners:
        examiners.survey(DoctorReport({}))
        places = [(rank.node_id, rank.card) for rank in examiners.group(cuda=True, ranks_per_gpu=2).ranks]
    cards = [(node["NodeID"], card) for node in ray.nodes() for card in range(int(node["Resources"].get("GPU", 0)))]
    assert places == sorted(cards * 2) and len(places) >= 6


def test_a_smaller_group_takes_the_largest_nodes_and_a_larger_one_is_refused():
    with closing(Examiners(120)) as examiners:
        examiners.survey(DoctorReport({}))
        assert [rank.address for rank in examiners.group(cuda=True, size=2).ranks] == ["127.0.0.3"] * 2
    with pytest.raises(SystemExit, match="--expert-parallel-size is 5, and there is room for 4 ranks"):
        main(["doctor", "--ray-address", "auto", "--device", "cpu", "--expert-parallel-size", "5"])
