"""The renderer, against recorded results and a plain NumPy model."""

import functools
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import gk
import harness
import numpy as np
import pytest
from gk.stdlib import psf
from gk.stdlib._load import load
from harness import ROOT, assert_same, near, raises
from hypothesis import given, settings
from hypothesis import strategies as st
from psf_devices import QUICK

METHODS = pytest.mark.parametrize("method", ["tiled", "atomic"])
TABLE = psf.Table(np.random.default_rng(0).uniform(0.1, 1, (4, 4, 11, 11)))
SIZE = (75, 53)

_NAMES = [name for name in harness.selected(harness.devices()) if name != "reference"]


@pytest.fixture(params=QUICK)
def quick(request):
    return harness.devices()[request.param]


@pytest.fixture
def one():
    return harness.devices()[QUICK[0]]


def model(size, table, x, y, flux, color, radius, max_radius=None, dtype=np.float64):
    (width, height), phases, edge = size, table.phases, table.radius
    weights, most = table.weights.astype(dtype), edge if max_radius is None else max_radius
    image = np.zeros((height, width, color.shape[1]))
    with np.errstate(over="ignore"):
        columns = [np.asarray(a).astype(dtype) for a in (x, y, flux, color, radius)]
        for x, y, flux, color, radius in zip(*columns, strict=True):
            if max(abs(x), abs(y)) > 1e9:
                continue
            fx, fy = x - np.floor(x), y - np.floor(y)
            px, py = min(int(fx * phases), phases - 1), min(int(fy * phases), phases - 1)
            tx, ty = fx * phases - px, fy * phases - py
            s = int(min(np.ceil(radius), most))
            dy, dx = np.mgrid[-s : s + 1, -s : s + 1]
            row, column = int(np.floor(y)) + dy, int(np.floor(x)) + dx
            lit = (dx.astype(dtype) + 0.5 - fx) ** 2 + (
                dy.astype(dtype) + 0.5 - fy
            ) ** 2 <= radius**2
            lit &= (row >= 0) & (row < height) & (column >= 0) & (column < width)
            (a, b), (c, d) = weights[py : py + 2, px : px + 2, dy[lit] + edge, dx[lit] + edge]
            weight = (1 - ty) * ((1 - tx) * a + tx * b) + ty * ((1 - tx) * c + tx * d)
            image[row[lit], column[lit]] += color * flux * weight[:, None]
    return image


def random_events(count, size=SIZE, channels=3, seed=0, reach=7):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.uniform(-reach, size[0] + reach, count),
        "y": rng.uniform(-reach, size[1] + reach, count),
        "flux": rng.uniform(0.5, 4, count),
        "color": rng.random((count, channels)),
        "radius": rng.uniform(0, reach, count),
    }


def render(device, events, size=SIZE, table=TABLE, **options):
    renderer = psf.Renderer(*size, table, device=device, **options)
    renderer.add(**events)
    return np.asarray(renderer.image())


def on(device, events):
    return {name: gk.asarray(column, device=device) for name, column in events.items()}


@functools.cache
def recorded():
    with np.load(ROOT / "tests" / "data" / "psf_reference.npz") as file:
        events = dict(file)
    return events, psf.Table(events.pop("table")), events.pop("image")


@functools.cache
def first_tiled_image():
    events, table, _ = recorded()
    return render(harness.devices()[QUICK[0]], events, table=table, method="tiled")


@METHODS
@pytest.mark.parametrize("name", _NAMES)
def test_the_recorded_image(name, method):
    device, (events, table, expected) = harness.devices()[name], recorded()
    image = render(device, events, table=table, method=method)
    assert_same(image, near(expected, 1e-12))
    if method == "tiled":
        assert_same(image, first_tiled_image())


def test_the_interpreter_agrees_and_finds_no_race(one, monkeypatch):
    """It would take half a minute over the recorded events, so these only crowd one tile."""
    events, size = random_events(1100, (6, 6), reach=2), (17, 6)
    expected = render(one, events, size, method="tiled")
    monkeypatch.setattr(psf._renderer, "load", functools.partial(load, sanitize=True))
    assert_same(render("reference", events, size, method="tiled"), expected)
    assert_same(render("reference", events, size, method="atomic"), near(expected, 1e-12))


def test_tiny_device_limits_change_no_bit(small_device):
    events, table, _ = recorded()
    assert_same(render(small_device, events, table=table, method="tiled"), first_tiled_image())


@st.composite
def scenes(draw):
    size = draw(st.integers(1, 70)), draw(st.integers(1, 50))
    phases, edge, seed = draw(st.integers(1, 5)), draw(st.integers(0, 20)), draw(st.integers(0, 99))
    shape = (phases + 1,) * 2 + (2 * edge + 1,) * 2
    table = psf.Table(np.random.default_rng(seed).uniform(0.1, 1, shape))
    events = random_events(draw(st.integers(0, 150)), size, seed=seed, reach=edge + 2)
    if draw(st.booleans()):  # onto phases, pixel edges and exact radii
        events = {name: np.round(column * 2) / 2 for name, column in events.items()}
    special = st.sampled_from([0.0, -0.0, -1e-20, 1e300, -1e300, 2.0**31, -(2.0**32), 16 - 1e-15])
    for name in ("x", "y", "radius"):
        for k, value in enumerate(draw(st.lists(special, max_size=min(3, len(events["x"]))))):
            events[name][k] = abs(value) if name == "radius" else value
    return size, table, events, draw(st.none() | st.integers(0, edge))


@pytest.mark.slow
@settings(max_examples=40, derandomize=True)
@given(scenes())
def test_random_scenes(quick, scene):
    size, table, events, max_radius = scene
    expected = model(size, table, **events, max_radius=max_radius)
    for method in ("tiled", "atomic"):
        image = render(quick, events, size, table, method=method, max_radius=max_radius)
        assert_same(image, near(expected, 1e-12))


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "precision"), [(1, "single"), (2, "double"), (4, "single")])
def test_channels_and_precisions(channels, precision):
    dtype, rtol = (np.float32, 1e-5) if precision == "single" else (np.float64, 1e-12)
    events = random_events(1500, (20, 9), channels)
    events["x"][:2], events["radius"][2] = (1e300, -1e-20), 1e300
    expected, tiled = model((20, 9), TABLE, **events, dtype=dtype), []
    for name in QUICK:
        for method in ("atomic", "tiled"):
            options = {"channels": channels, "precision": precision, "method": method}
            image = render(harness.devices()[name], events, (20, 9), **options)
            assert image.dtype == dtype
            assert_same(image, near(expected, rtol))
        tiled.append(image)
    assert_same(tiled[0], tiled[-1])


@pytest.mark.parametrize("size", [(300, 260), (16 * 70_000, 1)], ids=["u16", "u32"])
def test_many_tiles(one, size):
    events = random_events(600, size)
    assert_same(
        render(one, events, size, method="tiled"), near(model(size, TABLE, **events), 1e-12)
    )


@pytest.mark.parametrize("count", [512, 513, 1024, 1025, 20_000])
def test_events_on_one_pixel(quick, count):
    """The pixel is at a corner of four tiles, so their tasks start at several places."""
    event = {"x": 16.25, "y": 31.5, "color": np.array([1.0, 2, 3]), "radius": 4.0}
    flux = np.arange(count, dtype=float)
    expected = model(SIZE, TABLE, flux=[flux.sum()], **{k: np.array([v]) for k, v in event.items()})
    assert_same(render(quick, {**event, "flux": flux}, method="tiled"), near(expected, 1e-12))


def test_a_tiny_negative_position_takes_the_last_phase(one):
    image = render(one, {"x": -1e-20, "y": -1e-20, "flux": 1, "radius": 1})
    assert image[0, 0, 0] == TABLE.weights[-1, -1, 6, 6] and np.count_nonzero(image) == 3


@METHODS
def test_a_zero_radius_lights_only_a_pixel_that_it_is_centred_on(one, method):
    image = render(one, {"x": [3.5, 8.4], "y": [2.5, 2.5], "flux": 1, "radius": 0}, method=method)
    assert np.argwhere(image[..., 0]).tolist() == [[2, 3]]


def test_defaults_and_other_forms_of_array(one):
    events = {**random_events(50), "color": np.ones((50, 3)), "radius": np.full(50, 3.0)}
    events["flux"] = np.arange(50.0)
    expected = render(one, events, method="tiled", max_radius=3)
    forms = {"x": events["x"].astype(">f8"), "y": events["y"].tolist(), "flux": np.arange(50)}
    assert_same(render(one, forms, method="tiled", max_radius=3), expected)
    forms["x"] = gk.asarray(events["x"].repeat(2), device=one)[::2]
    forms |= on(one, {"flux": np.arange(50, dtype=np.uint8), "radius": 3, "color": np.ones(3)})
    assert_same(render(one, forms, method="tiled", max_radius=3), expected)


def test_one_colour_of_one_channel_stands_for_every_event():
    r = psf.Renderer(2, 1, psf.Table(np.ones((2, 2, 1, 1))), channels=1, device="reference")
    r.add([0.5, 1.5], 0.5, [2, 6], color=[0.5])
    assert_same(r.image(), [[[1.0], [3.0]]])


def test_a_memory_limit_splits_batches_and_drops_nothing(one):
    table = psf.Table(np.random.default_rng(1).uniform(0.1, 1, (2, 2, 49, 49)))
    events, limit = random_events(2000), 200_000
    events["radius"] += 17
    images = []
    for given_events in (events, on(one, events)):
        renderer = psf.Renderer(*SIZE, table, method="tiled", memory_limit=limit, device=one)
        before = one.memory_info().used
        renderer.add(**given_events)
        assert one.memory_info().used - before <= limit
        assert renderer.stats.events == 2000
        assert renderer.stats.batches["tiled"] > -(-2000 // renderer._batch) > 1
        images.append(np.asarray(renderer.image()))
    assert_same(images[0], near(model(SIZE, table, **events), 1e-12))
    assert_same(images[1], images[0])


def test_the_peak_of_scratch_memory_is_within_the_limit(one, monkeypatch):
    table, limit, peaks = psf.gaussian(3, radius=24, phases=2), 2**21, []
    renderer = psf.Renderer(*SIZE, table, method="tiled", memory_limit=limit, device=one)
    one.synchronize()
    pool, before = one._backend.pool, one.memory_info().used
    take = pool.take

    def measured(*args):
        lease = take(*args)
        peaks.append(pool.reserved - pool.idle_bytes - before)
        return lease

    monkeypatch.setattr(pool, "take", measured)
    renderer.add(**{**random_events(20_000), "radius": np.full(20_000, 24.0)})
    assert limit // 4 < max(peaks) <= limit


def test_dropped_renderers_leave_nothing_behind(one):
    events, used = random_events(900), []
    for _ in range(20):
        render(one, events, method="tiled")
        used.append(one.memory_info().used)
    # The stream may still hold the last upload.
    assert used[-1] - used[0] <= 2 * sum(column.nbytes for column in events.values())


def test_arrays_may_be_reused_at_once_by_several_threads(one):
    renderer = psf.Renderer(*SIZE, TABLE, memory_limit=2**18, device=one)
    parts = [random_events(900, seed=seed) for seed in range(4)]

    def produce(number):
        for _ in range(3):
            arrays = {name: column.copy() for name, column in parts[number].items()}
            arrays = on(one, arrays) if number % 2 else arrays
            renderer.add(**arrays)
            for array in arrays.values():
                array[...] = np.nan

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(produce, range(4)))
    assert renderer.stats.events == 4 * 3 * 900
    assert_same(renderer.image(), near(3 * sum(model(SIZE, TABLE, **p) for p in parts), 1e-12))


def test_a_long_call_is_checked_and_staged_in_pieces(one):
    count = 300_000
    events = {"x": np.full(count, -99.0), "y": np.full(count, 5.5), "flux": np.arange(count) + 1.0}
    events["x"][[0, 131_072, -1]] = 7.5
    renderer = psf.Renderer(*SIZE, TABLE, method="tiled", device=one)
    renderer.add(**events)
    assert_same(renderer.image(), near(render(one, {"x": 7.5, "y": 5.5, "flux": 431_074}), 1e-12))
    events["y"][[299_000, 200_000]] = np.nan
    with raises(ValueError, "event 200000 has y nan"):
        renderer.add(**events)


def test_an_image_is_a_copy_and_can_be_continued(one):
    first, second = random_events(300, seed=1), random_events(300, seed=2)
    whole, resumed = (psf.Renderer(*SIZE, TABLE, method="tiled", device=one) for _ in range(2))
    whole.add(**first)
    saved = whole.image()
    whole.add(**second)
    for image in (saved, np.asarray(saved)):
        resumed.load(image)
        resumed.add(**second)
        assert_same(resumed.image(), whole.image())
    with raises(ValueError, "(53, 75, 3)", "(75, 53, 3)"):
        resumed.load(np.zeros((75, 53, 3)))
    assert_same(resumed.image(), whole.image())


def test_auto_chooses_by_the_size_of_a_batch(one):
    renderer = psf.Renderer(*SIZE, TABLE, device=one)
    renderer.add([], [], [])
    assert not np.asarray(renderer.image()).any()
    renderer.add(**random_events(10))
    assert renderer.stats.batches == {"tiled": 0, "atomic": 1}
    renderer.add(**random_events(100_000))
    stats = renderer.stats
    assert (stats.events, stats.batches) == (100_010, {"tiled": 1, "atomic": 1})
    assert list(stats.seconds) == ["check", "upload", "bin", "sum"]
    assert min(stats.seconds.values()) > 0


@pytest.mark.parametrize("resident", [False, True], ids=["host", "device"])
def test_a_bad_event_is_named_and_its_call_adds_nothing(one, resident):
    renderer = psf.Renderer(*SIZE, TABLE, memory_limit=2**16, device=one)
    renderer.add(**random_events(20))
    before = renderer.image()
    cases = [(name, value) for name in random_events(0) for value in (np.nan, np.inf, -np.inf)]
    for name, value in [*cases, ("radius", -1e-300)]:
        events = random_events(1000)
        events["x"][999] = np.nan
        events[name].reshape(1000, -1)[777, -1] = value
        with raises(ValueError, f"event 777 has {name}", "nothing was added"):
            renderer.add(**(on(one, events) if resident else events))
    assert renderer.stats.events == 20
    assert_same(renderer.image(), before)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"y": np.zeros(4)}, ValueError, "x has 5, y has 4"),
        ({"radius": np.zeros(1)}, ValueError, "radius has 1"),
        ({"color": np.zeros((5, 2))}, ValueError, "color must have shape (n, 3)"),
        ({"color": np.zeros(5)}, ValueError, "color must have shape (n, 3)"),
        ({"x": np.zeros((5, 1))}, ValueError, "x must have shape (n,)"),
        ({"flux": np.zeros(5, complex)}, TypeError, "flux needs"),
        ({"flux": None}, TypeError, "flux needs"),
        ({"flux": np.ma.masked_equal(np.arange(5), 3)}, ValueError, "event 3 has a masked flux"),
    ],
)
def test_malformed_events(one, change, error, text):
    with raises(error, text):
        render(one, random_events(5) | change)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"width": 0}, ValueError, "width must be an integer from 1"),
        ({"height": 2.5}, ValueError, "height must be an integer"),
        ({"channels": 5}, ValueError, "channels must be an integer from 1 to 4"),
        ({"max_radius": 6}, ValueError, "max_radius must be an integer from 0 to 5"),
        ({"method": "fast"}, ValueError, "'tiled'"),
        ({"precision": "mixed"}, ValueError, "'single'"),
        ({"memory_limit": 100}, ValueError, "one event needs"),
        ({"table": TABLE.weights}, TypeError, "psf.Table"),
    ],
)
def test_bad_settings(change, error, text):
    with raises(error, text):
        psf.Renderer(**{"width": 8, "height": 8, "table": TABLE, **change})


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_shows_progress(one, monkeypatch, terminal):
    tqdm = pytest.importorskip("tqdm")
    bar, screen = tqdm.tqdm, io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    monkeypatch.setattr(sys, "stderr", screen)
    render(one, random_events(500), memory_limit=2**16)
    assert ("/500" in screen.getvalue()) == terminal


def test_kernels_can_import_the_model(one):
    module = gk.compile("""
from std.psf import weight

kernel star(table: f32[p, p, d, d], x: f64, y: f64, radius: f64, image: mut f64[h, w]):
    for row, column in parallel(h, w):
        image[row, column] = weight(table, x, y, radius, row, column)
""")
    image = gk.empty(SIZE[::-1], device=one)
    for x, y, radius in [(20.3, 7.9, 3.7), (-1e-20, 54.0, 1e300), (1e300, 0.0, 2.0)]:
        module.star(TABLE.weights, x, y, radius, image)
        event = {"x": x, "y": y, "flux": 1, "radius": radius}
        assert_same(image, render(one, event)[..., 0])


def test_the_gpu_kernels_compile_for_cuda():
    kernels, zeros = load("psf"), np.zeros
    image, events, table = zeros((1, 1, 3)), zeros((1, 6)), zeros(64, np.uint64)
    optics, bins = kernels._Optics(1, 0, 0), (zeros(1, "u2"), zeros(1, "i4"), zeros((1, 2), "i4"))
    for kernel, *args in [
        (kernels._add_tiled, image, events, table, table.copy(), optics, *bins, 3),
        (kernels._add_atomic, image, events, table, optics),
        (kernels._bin, events, zeros(1, np.int64), 0, 1, 0, 1, 1, np.uint16, 9),
    ]:
        harness.compile_cuda(kernel.dump(*args, target="cuda"))
