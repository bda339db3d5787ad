from collections import Counter
from types import SimpleNamespace

import pytest

from moray.actors.crew import Crew, Site
from moray.config.engine import EngineConfig


@pytest.mark.parametrize(
    ("nodes", "neighbours", "spans_nodes"),
    [("aaaa", 4, False), ("aabb", 2, True), ("aaa", 3, False), ("ab", 1, True)],
)
def test_a_group_of_four_spans_nodes_only_by_the_ranks_that_it_has(nodes, neighbours, spans_nodes):
    config = EngineConfig(model="m", device="cpu", data_parallel_size=4).settle(0)
    crew = Crew(config, 0, Site(lambda: Counter(nodes), changed=None), lose=None)
    for place, node in enumerate(nodes):
        crew.members[place] = SimpleNamespace(where=SimpleNamespace(node_id=node, machine=node))
    seat = crew.seat(crew.members[0], config, 0, None, whole=True)
    assert (seat.neighbours, seat.spans_nodes) == (neighbours, spans_nodes)
