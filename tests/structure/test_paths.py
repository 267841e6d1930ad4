import numpy as np
import pytest

from factorgraphs.structure.paths import find_paths


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_paths_are_found_and_run_the_way_of_their_pairs(both_modes, seed):
    rng = np.random.default_rng(seed)
    *paths, outside = np.split(rng.permutation(30), [1, 3, 12, 25])
    pairs = np.vstack([np.column_stack([path[:-1], path[1:]]) for path in paths * 2])
    members = ~np.isin(np.arange(30), outside)
    found = find_paths(rng.permutation(pairs), members)
    assert sorted(found.variables.row(i).tolist() for i in range(4)) == sorted(p.tolist() for p in paths)
    assert (found.steps[outside] == -1).all()

    flipped = rng.random(len(pairs)) < 0.5
    pairs[flipped] = pairs[flipped, ::-1]
    found = find_paths(pairs, members)
    steps, is_reversed = found.arrivals(pairs)
    walked = found.variables.items[np.column_stack([steps - 1, steps])]
    assert (np.where(is_reversed[:, None], walked[:, ::-1], walked) == pairs).all()
    assert len(found.variables.start) == 5


@pytest.mark.parametrize("pairs", [[(0, 1), (1, 2), (2, 0)], [(0, 1), (0, 2), (0, 3)]], ids=["ring", "fork"])
def test_other_shapes_are_no_paths(both_modes, pairs):
    assert find_paths(np.array(pairs), np.ones(5, bool)) is None
