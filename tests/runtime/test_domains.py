import gk
import numpy as np
import pytest
from harness import raises
from hypothesis import given
from hypothesis import strategies as st

PLATE = gk.Domain((-1, 0), (2, 0.5), (8, 4))


def cells(region, shape=PLATE.shape):
    chosen = np.zeros(shape, bool)
    chosen[region] = True
    return np.argwhere(chosen).tolist()


def test_points():
    assert cells(PLATE.point(0.3, 0.4)) == [[5, 3]]
    assert cells(PLATE.point(-1, 0)) == [[0, 0]]
    assert cells(PLATE.point(-0.75, 0.125)) == [[1, 1]]
    for outside in [(-1 - 1e-9, 0.1), (0, -1e-9), (1, 0.1), (0, 0.5), (np.nan, 0), (np.inf, 0)]:
        assert cells(PLATE.point(*outside)) == []
    with raises(ValueError, "2 coordinates"):
        PLATE.point(0.5)


def test_boxes():
    assert cells(PLATE.box((-0.875, 0.1), (-0.5, 0.2))) == [[0, 1], [1, 1]]
    assert len(cells(PLATE.box((-np.inf, -9), (9, np.inf)))) == 32
    assert cells(PLATE.box((0.5, 0), (-0.5, 1))) == cells(PLATE.box((2, 0), (3, 1))) == []


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.integers(1, 1000), st.data())
def test_a_cell_holds_its_lower_edge_and_its_centre(origin, size, n, data):
    domain, k = gk.Domain(origin, size, n), data.draw(st.integers(0, n - 1))
    edge, centre = origin + size * k / n, origin + size * (k + 0.5) / n
    assert domain.point(edge) == domain.point(centre) == (slice(k, k + 1),)
    assert domain.box(centre, centre) == (slice(k, k + 1),)


def test_coarsening():
    assert PLATE.coarsen(2) == gk.Domain((-1, 0), (2, 0.5), (2, 1))
    with raises(ValueError, "(8, 4)", "3 times"):
        PLATE.coarsen(3)


@pytest.mark.parametrize("args", [(0, 0, 4), (0, 1, 0), ((0, 0), 1, 4), (np.nan, 1, 4)])
def test_bad_domains(args):
    with pytest.raises(ValueError):
        gk.Domain(*args)
