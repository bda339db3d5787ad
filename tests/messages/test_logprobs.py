import gc
import pickle

import pytest

from moray.messages.logprobs import PackedLogprobs
from moray.messages.requests import Logprobs


@pytest.mark.parametrize("alternatives", [0, 3])
def test_packed_logprobs_read_as_the_list_that_they_were(alternatives):
    entries = [Logprobs(-0.1 * row, [(200_000 + row, -1 / 3 - n) for n in range(alternatives)]) for row in range(9)]
    packed = pickle.loads(pickle.dumps(PackedLogprobs(entries)))
    assert repr(list(packed)) == repr(entries)  # the ids are integers again
    for index in (0, -1, slice(2, 5), slice(-3, None), slice(7, 99), slice(5, 2), slice(None, None, -2)):
        assert packed[index] == entries[index]
    rows = [(entry.chosen, [token for token, _ in entry.top], [value for _, value in entry.top]) for entry in entries]
    assert list(PackedLogprobs(packed).rows(7, 99)) == rows[7:]
    with pytest.raises(IndexError):
        packed[9]
    packed.truncate(4)
    packed.append(entries[8])
    assert packed == [*entries[:4], entries[8]] != PackedLogprobs() == []


def test_they_give_the_collector_nothing_to_walk():
    packed = PackedLogprobs([Logprobs(-1.0, [(1000, -2.0)] * 20)] * 1000)
    assert len([inner for outer in gc.get_referents(packed) for inner in gc.get_referents(outer)]) < 100
