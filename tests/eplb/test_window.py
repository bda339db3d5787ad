import numpy as np

from moray.eplb.window import LoadWindow

APART, SWAPPED = np.array([[[0], [1]]]), np.array([[[1], [0]]])


def test_old_load_slides_out():
    window = LoadWindow(10, layers=1, experts=2, ranks=2)
    assert window.expert_load.tolist() == [[0, 0]]
    window.add(6, np.array([[100, 0]]), APART)
    window.add(6, np.array([[10, 1]]), APART)
    assert (window.steps, window.expert_load.tolist()) == (12, [[110, 1]])
    window.add(4, np.array([[20, 2]]), SWAPPED)
    assert (window.steps, window.expert_load.tolist()) == (10, [[30, 3]])
    assert window.samples.tolist() == [[[10, 1]], [[20, 2]]]
    assert window.rank_load.tolist() == [[12, 21]]


def test_a_window_of_many_short_samples_stays_close_to_its_size():
    window = LoadWindow(640, layers=1, experts=2, ranks=2)
    for _ in range(1505):
        window.add(1, np.array([[1, 2]]), APART)
    assert 640 <= window.steps < 650
    assert window.expert_load.tolist() == [[window.steps, 2 * window.steps]]


def test_chance_is_not_taken_for_imbalance():
    window = LoadWindow(10, layers=3, experts=2, ranks=2)
    table = APART.repeat(3, 0)
    window.add(1, np.array([[6, 4], [600, 400], [0, 0]]), table)
    assert window.significant_samples(table).tolist() == [[[0, 0], [600, 400], [0, 0]]]
