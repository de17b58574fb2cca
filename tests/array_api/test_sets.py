import gk.array_api as xp
import numpy as np
import pytest
from agreement import agree, everywhere, sample
from harness import assert_same

ARRAYS = {
    "integers": sample((20, 20), "i1"),
    "bools": sample((7,), "?"),
    "floats": np.array([[np.nan, 0.0, 2], [-0.0, np.nan, 2]], "f4"),
    "complex": sample((60,), "i1") // 4 + 1j * (sample((60,), "i1", 1) // 4),
    "one": np.array(3, "i1"),
    "none": np.zeros((0, 2), "i1"),
}


@everywhere
@pytest.mark.parametrize("kind", ARRAYS)
def test_unique(on, kind):
    for name in ("unique_all", "unique_counts", "unique_inverse"):
        agree(on, lambda xp, x, name=name: getattr(xp, name)(x), ARRAYS[kind])
    # The standard leaves the order open, and NumPy's `unique_values` does not sort.
    x = xp.asarray(ARRAYS[kind], device=on)
    assert_same(xp.unique_values(x), xp.unique_all(x).values)


@everywhere
def test_complex_nans_are_distinct_and_part_no_equals(on):
    x = xp.asarray([1 + 2j, complex(1, np.nan), 1 + 2j, complex(1, np.nan)], device=on)
    assert_same(xp.unique_counts(x).counts, [2, 1, 1])


@everywhere
def test_isin(on):
    x = sample((4, 5), "i1")
    for a, b in [(x, sample((2, 3), "u1")), (x, x[0, :1]), (x, x[:0]), (x[:0], x)]:
        agree(on, lambda xp, a, b: xp.isin(a, b), a, b)
        # array-api-strict ignores `invert`.
        got = xp.isin(xp.asarray(a, device=on), xp.asarray(b, device=on), invert=True)
        assert_same(got, np.isin(a, b, invert=True))
    agree(on, lambda xp, a: xp.isin(a, 4), x)
    agree(on, lambda xp, a: xp.isin(int(x[1, 1]), a), x)


@everywhere
@pytest.mark.parametrize("kind", ["floats", "complex"])
def test_isin_compares_as_equal_does(on, kind):
    x = ARRAYS[kind]
    a = xp.asarray(x, device=on)
    assert_same(xp.isin(a, xp.reshape(a, (-1,))[:2]), np.isin(x, x.ravel()[:2]))


def test_mistakes():
    with pytest.raises(TypeError, match="isin needs a"):
        xp.isin(1, 2)
    with pytest.raises(TypeError, match="unique_all takes a"):
        xp.unique_all([1, 2])
