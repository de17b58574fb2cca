"""gk.np.random: NumPy's shapes, dtypes, errors and distributions, with numbers of its own."""

import copy
import inspect
import itertools
import pickle

import gk
import harness
import numpy
import pytest
from gk import np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy_oracle import default_device


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with default_device("reference"):
        yield


# Each method's parameters. Those that draw by rejection have a case for each of their branches.
DRAWS = [
    *((name, ()) for name in ("random", "standard_normal", "standard_exponential")),
    ("standard_cauchy", ()),
    *((name, (-1, 3)) for name in ("uniform", "normal", "lognormal", "laplace", "logistic")),
    *(("gumbel", (1, 2)), ("triangular", (-1, 0, 3)), ("standard_gamma", (2,))),
    *((name, (2.5,)) for name in ("exponential", "rayleigh", "weibull", "pareto", "chisquare")),
    *(("standard_t", (3,)), ("beta", (0.2, 3)), ("geometric", (0.2,))),
    *(("gamma", (shape, 2)) for shape in (0.1, 1, 1e6)),
    *(("poisson", (mean,)) for mean in (0.3, 9.9, 10, 60, 1e12)),
    *(("binomial", pair) for pair in ((5, 0.3), (40, 0.9), (20, 0.5), (900, 0.7), (10**11, 1e-3))),
    *(("integers", pair) for pair in ((-3, 4), (0, 3 << 61), (-(2**63), 2**63))),
    ("choice", (5,)),
]


def gap(a, b):
    """The two-sample Kolmogorov-Smirnov statistic, scaled so that 2.2 is passed once in 8,000."""
    a, b, both = map(numpy.sort, (a, b, numpy.concatenate([a, b])))
    shares = [numpy.searchsorted(x, both, "right") / len(x) for x in (a, b)]
    return numpy.abs(shares[0] - shares[1]).max() * (len(a) * len(b) / len(both)) ** 0.5


@pytest.mark.slow
def test_distributions_are_numpys(real_device):
    if harness.is_thinned(real_device):
        pytest.skip("one CPU driver is enough")
    gaps = {}
    with default_device(real_device):
        mine, theirs = np.random.default_rng(1), numpy.random.default_rng(1)
        for name, parameters in DRAWS:
            got, want = (getattr(rng, name)(*parameters, size=400_000) for rng in (mine, theirs))
            assert got.device == real_device and got.dtype == want.dtype
            gaps[name, parameters] = gap(numpy.asarray(got), want)
        for name, parameters in [
            ("dirichlet", ([0.1, 2, 5],)),
            ("multinomial", (50, [0.1, 0, 0.6, 0.3])),
            ("multivariate_normal", ([1, 2, 3], [[2, 1, 0], [1, 1, 0], [0, 0, 0.5]])),
        ]:
            got, want = (getattr(rng, name)(*parameters, size=100_000) for rng in (mine, theirs))
            weights = numpy.arange(want.shape[1]) ** 2 - 2
            gaps[name] = gap(numpy.asarray(got) @ weights, want @ weights)
        chances = [0.5, 0, 0.2, 0.3]
        got, want = (rng.choice([7, 8, 9, 3], 100_000, p=chances) for rng in (mine, theirs))
        gaps["weighted"] = gap(numpy.asarray(got), want)
        rising = numpy.arange(40_000) ** 2 / numpy.sum(numpy.arange(40_000) ** 2)
        got, want = (rng.choice(40_000, 20_000, False, rising) for rng in (mine, theirs))
        gaps["weighted, without replacement"] = gap(numpy.asarray(got), want)
        gaps["the order of those"] = gap(numpy.asarray(got[:5000]), want[:5000])
        rows = numpy.tile(numpy.arange(3), (60_000, 1))
        got, want = (
            numpy.asarray(rng.permuted(rows, axis=1)) @ [9, 3, 1] for rng in (mine, theirs)
        )
        gaps["permuted"] = gap(got, want)
    assert {name: size for name, size in gaps.items() if size > 2.2} == {}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters"), dict(DRAWS).items())
@settings(max_examples=4)
@given(size=st.sampled_from([None, 3, (2, 3), (0, 3), (), 2]), is_array=st.booleans())
@example(size=(), is_array=True)
def test_shapes_and_types_are_numpys(name, parameters, size, is_array):
    if is_array and parameters and name != "choice":
        parameters = ([parameters[0]] * 3, *parameters[1:])
    mine, theirs = np.random.default_rng(0), numpy.random.default_rng(0)
    # NumPy's `integers` lets three lower bounds pass for one number. Its other samplers refuse.
    their_size = 2 if (name, size, is_array) == ("integers", (), True) else size
    try:
        want = getattr(theirs, name)(*parameters, size=their_size)
    except ValueError:
        with pytest.raises(ValueError):
            getattr(mine, name)(*parameters, size=size)
        return
    got = getattr(mine, name)(*parameters, size=size)
    if isinstance(want, numpy.ndarray):
        assert (type(got), got.shape, got.dtype) == (gk.Array, want.shape, want.dtype)
    else:
        assert type(got) is type(want)


def test_every_method_is_tested():
    tested = {name for name, _ in DRAWS} | {"dirichlet", "multinomial", "multivariate_normal"}
    tested |= {"permutation", "permuted", "shuffle", "spawn"}
    assert {name for name in vars(np.random.Generator) if not name.startswith("_")} == tested


def test_a_seed_fixes_the_numbers_and_each_call_gives_new_ones():
    rng = np.random.default_rng(7)
    first, clones = rng.random(4).tolist(), [copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))]
    second = rng.random(4).tolist()
    assert np.random.default_rng(7).random(4).tolist() == first
    assert [clone.random(4).tolist() for clone in clones] == [second, second]
    others = [np.random.default_rng(8), np.random.default_rng(), *rng.spawn(2)]
    drawn = [*first, *second, *(x for other in others for x in other.random(4).tolist())]
    assert len(set(drawn)) == len(drawn) and np.random.default_rng(rng) is rng


def test_every_device_draws_the_same_numbers(real_device):
    want = np.random.default_rng(3).random(9, np.float32)
    with default_device(real_device):
        harness.assert_same(np.random.default_rng(3).random(9, np.float32), numpy.asarray(want))


def test_the_older_functions_share_one_state():
    np.random.seed(5)
    state = np.random.RandomState(5)
    for name, parameters in [
        ("rand", (2, 3)),
        ("randn", (2,)),
        ("random_sample", (2,)),
        ("rand", ()),
    ]:
        got, want = (getattr(x, name)(*parameters) for x in (np.random, state))
        assert numpy.array_equal(got, want) and numpy.shape(got) == parameters
    assert type(np.random.randint(3)) is int
    for name, function in vars(np.random).items():
        assert not inspect.ismethod(function) or function.__name__ == name


@pytest.mark.slow
def test_shuffles_keep_the_elements():
    rng, rows, items = np.random.default_rng(0), np.arange(40).reshape(20, 2), list("abcdefghij")
    shuffled = rows.copy()
    rng.shuffle(shuffled)
    rng.shuffle(items)
    for moved in (shuffled, rng.permutation(rows), rng.choice(rows, 20, replace=False)):
        assert sorted(moved.tolist()) == rows.tolist() != moved.tolist()
    assert sorted(items) == list("abcdefghij") != items
    assert sorted(rng.permutation(9).tolist()) == list(range(9))


@pytest.mark.slow
def test_integers_reach_both_ends_of_any_dtype():
    rng = np.random.default_rng(0)
    for dtype, endpoint in itertools.product(("i1", "u1", "i8", "u8"), (False, True)):
        most = int(numpy.iinfo(dtype).max)
        drawn = rng.integers(most - 2, most + (not endpoint), 40, dtype, endpoint)
        assert drawn.dtype == dtype and set(drawn.tolist()) == {most - 2, most - 1, most}


@pytest.mark.parametrize(
    "call",
    [
        *("normal(0, -1)", "normal([0, 0], 1, 3)", "gamma(-1)", "beta(0, 1)", "poisson(-1)"),
        *("binomial(3, 1.5)", "binomial(3, float('nan'))", "geometric(0)", "triangular(0, 2, 1)"),
        *("integers(3, 3)", "integers(0, 257, dtype='u1')", "integers(-1, 3, dtype='u8')"),
        *("choice(0)", "choice(3, 4, False)", "choice(2, p=[0.5, 0.6])", "choice(2, p=[1])"),
        "multinomial(3, [0.8, 0.8, 0])",
    ],
)
def test_bad_parameters_are_errors(call):
    for library in (numpy, np):
        with pytest.raises(ValueError):
            eval(f"rng.{call}", {"rng": library.random.default_rng(0)})
