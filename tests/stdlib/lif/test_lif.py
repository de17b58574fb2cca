"""Spiking networks, against recorded results, published vectors and a NumPy model."""

import copy
import io
import pickle
import sys

import gk
import harness
import numpy as np
import pytest
from gk.stdlib import lif
from gk.stdlib.lif import _delivery, _engine
from harness import ROOT, raises
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from spiking import DEFAULTS, EVERYTHING, METHODS, on_one, on_quick, simulate

DATA = ROOT / "tests" / "data"
every_method = pytest.mark.parametrize("method", METHODS)


def build(n, fields, synapses, inputs, device, **options):
    """The network of `simulate`'s arguments."""
    net = lif.Network(device, **options)
    stimulus, cells = (
        net.add_input(inputs, name="in"),
        net.add_population(n, **fields, name="cells"),
    )
    pre, post, weight, delay = map(np.asarray, synapses)
    for source, first, own in ((stimulus, n, pre >= n), (cells, 0, pre < n)):
        lists = {"pre": pre[own] - first, "post": post[own], "weight": weight[own]}
        net.connect(source, cells, **lists, delay=delay[own])
    return net


def run(net, counts, record=EVERYTHING):
    result = net.run(counts.shape[-2], {net["in"]: counts}, record)
    return {name: getattr(result, name)[net["cells"]] for name in (*record, "counts")}


def assert_agree(got, want, rows=slice(None), trial=...):
    for name in got.keys() - {"counts"}:
        assert_array_equal(got[name][trial], want[name][rows], name)
    assert_array_equal(got["counts"][trial], want["spikes"][rows].sum(axis=0))


def random_network(rng, n, inputs, synapses, longest=5):
    """The first two neurons use every feature, so that all these networks share their kernels."""
    ranges = {"potential": (-99, 99), "threshold": (-5, 90), "negative_threshold": (0, 90)}
    ranges |= {"leak": (-9, 9), "reset": (-99, 40), "flags": (0, 32), "activity": (-9, 5)}
    ranges |= {"decay": (1, 65536), "refractory": (1, 4)}
    fields = {name: rng.integers(*bounds, n) for name, bounds in ranges.items()}
    fields["flags"][:2] = 0, 31
    for name in ("decay", "refractory"):
        fields[name][2:] *= rng.integers(0, 2, n - 2)
    bounds = (0, n + inputs), (0, n), (-40, 60), (1, longest + 1)
    return n, fields, [rng.integers(*pair, synapses) for pair in bounds]


# Results from elsewhere


@every_method
def test_the_recorded_reference_whole_and_split(device, method, tmp_path):
    with np.load(DATA / "lif_reference.npz") as file:
        d = dict(file)
    fields = {name: d[name] for name in DEFAULTS if name in d}
    synapses = [d[name] for name in ("pre", "post", "weight", "delay")]
    want = {"spikes": d["spikes"] != 0, "potential": d["potentials"]}
    want["pre_impact"] = simulate(320, fields, synapses, d["external"])["pre_impact"]
    net = build(320, fields, synapses, 24, device, delivery=method)
    assert_agree(run(net, d["external"]), want)

    net.reset()
    assert_agree(run(net, d["external"][:13]), want, slice(13))
    net.save(tmp_path / "net.npz")
    net = lif.load(tmp_path / "net.npz", device, delivery=method)
    assert_agree(run(net, d["external"][13:]), want, slice(13, None))
    assert net.step == 120


# The numbers of the AltAI tests of the Kaspersky Neuromorphic Platform (KasperskyLab/knp at
# 70208e95, Apache-2.0): fields, the potential before each step, and the steps with a spike.
KNP = {
    "leak_rev": (
        {"potential": 100, "threshold": 200, "leak": -25},
        [100, 75, 50, 25, 0, -25, 0, -25, 0, -25],
        [],
    ),
    "leak_no_rev": (
        {"potential": 100, "threshold": 200, "negative_threshold": 65336, "leak": -25, "flags": 10},
        [100, 75, 50, 25, 0, -25, -50, -75, -100, -125],
        [],
    ),
    "saturate": (
        {"potential": 100, "threshold": 200, "negative_threshold": 60, "leak": -50, "flags": 10},
        [100, 50, 0, -50, -60, -60, -60, -60, -60, -60],
        [],
    ),
    "self_firing": (
        {"threshold": 110, "leak": 50},
        [0, 50, 100, 0, 50, 100, 0, 50, 100, 0],
        [2, 5, 8],
    ),
    # Nothing can arrive in step 0, so this has a warm-up step from 30.
    "impacts": (
        {"potential": 30, "threshold": 100, "leak": -30},
        [30, 0, 0, 20, 40, 60, 80, 50, 0, 50, 0],
        [1, 7, 9],
    ),
}


@every_method
@pytest.mark.parametrize("split", [0, 7])
def test_the_vectors_of_knp(device, method, split, tmp_path):
    if harness.is_thinned(device) and device not in harness.real_devices().values():
        pytest.skip("the test above covers the GPU schedule on this driver")
    net = lif.Network(device, delivery=method)
    for name, (fields, _, _) in KNP.items():
        net.add_population(1, **fields, name=name)
    net.add_population(1, flags=0, activity=-50)  # so that the reference's kernels serve
    looped = net.add_population(1, name="looped")
    net.connect(net.add_input(1), net["impacts"], weight=[[1]])
    net.connect(net.add_input(1), looped, weight=[[1]])
    net.connect(looped, looped, weight=[[1]], delay=6)
    counts = np.zeros((2, 20, 1), int)
    counts[0, :10, 0], counts[1, ::5] = [130, 50, 50, 50, 50, 0, 100, 80, 80, 80], 1

    parts = []
    for rows in np.split(counts, [split], axis=1):
        result = net.run(rows.shape[1], dict(zip(net.inputs, rows, strict=True)), EVERYTHING)
        parts.append({p.name: (result.pre_impact[p], result.spikes[p]) for p in net.populations})
        net.save(tmp_path / "net.npz")
        net = lif.load(tmp_path / "net.npz", device, delivery=method)
    got = {name: np.hstack([part[name] for part in parts])[..., 0] for name in parts[0]}
    for name, (_, potentials, spikes) in KNP.items():
        before, fired = got[name][:, : len(potentials)]
        assert (before.tolist(), np.flatnonzero(fired).tolist()) == (potentials, spikes), name
    assert np.flatnonzero(got["looped"][1]).tolist() == [1, 6, 7, 11, 12, 13, 16, 17, 18, 19]


# The NumPy model


@pytest.mark.slow
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(2, 40) | st.sampled_from([255, 256, 257, 600]),
    inputs=st.sampled_from([1, 7, 300]),
    density=st.sampled_from([0, 1, 8]),
    longest=st.integers(1, 20),
    batch=st.sampled_from([1, 3]),
    runs=st.lists(st.tuples(st.sampled_from(METHODS), st.integers(0, 15)), min_size=1, max_size=4),
)
@on_quick
def test_random_networks(quick_device, seed, n, inputs, density, longest, batch, runs):
    rng = np.random.default_rng(seed)
    network = random_network(rng, n, inputs, density * n, longest)
    counts = rng.poisson(0.5, (batch, sum(steps for _, steps in runs), inputs))
    wants = [simulate(*network, trial) for trial in counts]
    net = build(*network, inputs, quick_device, batch=batch)
    for net.delivery, steps in runs:
        rows = slice(net.step, net.step + steps)
        got = run(net, counts[:, rows])
        for trial, want in enumerate(wants):
            assert_agree(got, want, rows, trial)


@pytest.mark.parametrize("method", ["auto", "send_wide"])
@on_quick
def test_long_rows_and_the_kernels_for_plain_neurons(quick_device, method):
    rng = np.random.default_rng(1)
    fields = {"threshold": rng.integers(50, 900, 30), "leak": 20, "reset": -7}
    synapses = [rng.integers(*pair, 45_000) for pair in ((0, 32), (0, 30), (-9, 10), (1, 4))]
    counts = rng.poisson(0.3, (60, 2))
    want = simulate(30, fields, synapses, counts)
    assert want["spikes"].sum() > 50
    net = build(30, fields, synapses, 2, quick_device, delivery=method)
    assert_agree(run(net, counts, ("potential",)), want)


@on_one
def test_stretches_and_events(one_device, monkeypatch):
    monkeypatch.setattr(_engine, "_STRETCH_STEPS", 7)
    rng = np.random.default_rng(2)
    network, counts = random_network(rng, 20, 3, 150), rng.poisson(0.5, (2, 30, 3))
    for batch, given_counts in ((2, counts), (None, counts[0])):
        net = build(*network, 3, one_device, batch=batch, delivery="send_wide")
        steady = net.add_population(3, threshold=[1, 4, 99], leak=1)
        result = net.run(30, {net["in"]: given_counts}, (*EVERYTHING, "events"))
        potential = result.potential[net["cells"]].reshape(-1, 30, 20)[0]
        assert_array_equal(potential, simulate(*network, counts[0])["potential"])
        assert_array_equal(result.counts[steady].reshape(-1, 3)[0], [30, 7, 0])
        for group in net.populations:
            assert_array_equal(result.events[group], np.nonzero(result.spikes[group]))
    assert result.spikes[steady].dtype == bool
    assert result.potential[steady].dtype == np.int32


@on_one
def test_a_network_grows_and_is_copied_with_spikes_in_flight(one_device):
    net = lif.Network(one_device)
    stimulus, early = net.add_input(1), net.add_population(1, threshold=99)
    net.connect(stimulus, early, weight=[[5]], delay=3)
    net.run(2, {stimulus: [[1], [2]]}, "potential")
    late = net.add_population(1, threshold=99, potential=7)
    net.connect(stimulus, late, weight=[[1]], delay=4)
    for each in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net):
        result = each.run(5, {each.inputs[0]: [[3], [0], [0], [0], [0]]}, "potential")
        got = [result.potential[group][:, 0].tolist() for group in each.populations]
        assert got == [[0, 5, 15, 30, 30], [7, 7, 7, 7, 10]]
    with raises(KeyError, "did not record 'spikes'"):
        result.spikes[early]
    net.reset()
    assert net.step == 0
    assert net.run(9, record="potential").potential[early].max() == 0


@on_one
def test_matrices_are_the_same_as_lists(one_device):
    sparse = pytest.importorskip("scipy.sparse")
    rng = np.random.default_rng(3)
    weight, delay = rng.integers(-3, 9, (4, 6)), rng.integers(1, 5, (4, 6))
    delay[weight == 0] = 0
    pre, post = np.nonzero(weight)
    counts = rng.poisson(1, (20, 4))
    synapses = pre + 6, post, weight[pre, post], delay[pre, post]
    want = simulate(6, {"threshold": 30}, synapses, counts)
    for form in (np.ndarray.tolist, np.float32, sparse.csr_array, sparse.coo_matrix):
        net = lif.Network(one_device)
        source, cells = (
            net.add_input(4, name="in"),
            net.add_population(6, threshold=30, name="cells"),
        )
        net.connect(source, cells, weight=form(weight), delay=form(delay))
        assert_agree(run(net, counts, ("potential",)), want)


def test_the_step_in_a_kernel_of_ones_own(device):
    module = gk.compile(
        """
from std.lif import Neuron, State, step, RESET

kernel drive(cells: Neuron[n], states: mut State[n], current: i64[t, n], spikes: mut bool[t, n]):
    for i in parallel(n):
        for k in range(t):
            spikes[k, i] = step(cells[i], states[i], current[k, i])
""",
        device=device,
    )
    rng = np.random.default_rng(4)
    n, fields, _ = random_network(rng, 64, 0, 0)
    cells, states = np.zeros(n, module.Neuron.dtype), np.zeros(n, module.State.dtype)
    for name, values in fields.items():
        (cells if name in cells.dtype.names else states)[name] = values
    counts, spikes = rng.integers(-50, 70, (20, n)), np.zeros((20, n), bool)
    want = simulate(n, fields, (np.arange(n) + n, np.arange(n), np.ones(n), np.ones(n)), counts)
    module.drive(cells, states, np.vstack([0 * counts[:1], counts[:-1]]), spikes)
    assert_array_equal(spikes, want["spikes"])
    assert_array_equal(states["potential"], want["potential"][-1])
    with raises(gk.KernelAssertionError, "32 bits"):
        module.drive(cells, states, np.full((20, n), 2**40), spikes)


@on_one
def test_auto_follows_the_activity(one_device, monkeypatch):
    if one_device.backend == "reference":  # as it is when GK_TEST_DEVICES names nothing else
        pytest.skip("the choices that it expects are those for a driver")
    monkeypatch.setattr(_engine, "_STRETCH_STEPS", 8)
    monkeypatch.setattr(_delivery, "_WORTH_SORTING", 0)
    monkeypatch.setattr(_delivery, "_is_serial", lambda device: False)
    rng = np.random.default_rng(5)
    for fan_in, busy in ((3, "gather"), (40, "gather_wide")):
        n, fields, synapses = random_network(rng, 300, 1, 300 * fan_in, longest=1)
        synapses[2] = np.ones_like(synapses[2])
        for name, value in {"flags": 2, "reset": 0, "refractory": 0, "decay": 0}.items():
            fields[name][2:] = value
        for leak, method in ((0, "trial"), (999, busy)):
            fields |= {"threshold": 999, "leak": leak}
            net, counts = build(n, fields, synapses, 1, one_device), np.zeros((24, 1), int)
            result = net.run(24, record=EVERYTHING)
            assert result.delivery == method
            want = simulate(n, fields, synapses, counts)["potential"]
            assert_array_equal(result.potential[net["cells"]], want)


@on_one
@pytest.mark.parametrize("n", [700, 4500], ids=["in registers", "in memory"])
def test_a_group_runs_trials_larger_than_itself(one_device, n):
    rng = np.random.default_rng(8)
    network, counts = random_network(rng, n, 300, 9000), rng.poisson(0.4, (2, 9, 300))
    net = build(*network, 300, one_device, batch=2, delivery="trial")
    got = run(net, counts)
    for trial in range(2):
        assert_agree(got, simulate(*network, counts[trial]), trial=trial)


@pytest.mark.parametrize(("method", "held"), [*((m, False) for m in METHODS), ("trial", True)])
def test_the_kernels_have_no_races_and_compile_for_cuda(method, held, monkeypatch):
    monkeypatch.setattr(_delivery, "_is_held", lambda wiring: held)
    sources, load = [], _engine.load

    class Dumping:
        def __init__(self, name, **options):
            self.module = load(name, **options, sanitize=True)

        def __getattr__(self, name):
            found = getattr(self.module, name)

            def call(*args):
                sources.append(found.dump(*args, target="cuda"))
                return found(*args)

            return call if name.startswith("_run") else found

    monkeypatch.setattr(_engine, "load", Dumping)
    rng = np.random.default_rng(6)
    network, counts = random_network(rng, 9, 2, 60, longest=2), rng.poisson(1, (2, 4, 2))
    net = build(*network, 2, "reference", batch=2, delivery=method)
    assert_agree(run(net, counts), simulate(*network, counts[1]), trial=1)
    (source,) = sources
    harness.compile_cuda(source)


# Large values


@every_method
@on_quick
def test_sums_widen_with_spikes_in_flight(quick_device, method):
    big = 2**31 - 1
    synapses = [2, 3, 3, 3], [0, 0, 1, 1], [1, big, big, -big], [2, 1, 1, 1]
    fields = {"threshold": big, "reset": 5}
    counts = np.array([[9, 0], [0, 2], [0, 0], [0, 2**30], [0, 0]])
    want = simulate(2, fields, synapses, counts)
    assert want["spikes"][:, 0].tolist() == [0, 0, 1, 0, 1]
    net = build(2, fields, synapses, 2, quick_device, delivery=method)
    net.delivery = "send"  # one kernel less to compile
    assert_agree(run(net, counts[:1], ("potential",)), want, slice(1))
    net.delivery = method
    assert_agree(run(net, counts[1:], ("potential",)), want, slice(1, None))


@pytest.mark.parametrize("method", ["send", "send_wide", "gather"])
@on_one
def test_overflow_is_named_and_undone(one_device, method, monkeypatch):
    monkeypatch.setattr(_engine, "_STRETCH_STEPS", 3)
    rng = np.random.default_rng(7)
    net = build(*random_network(rng, 2, 1, 0), 1, one_device, batch=2, delivery=method)
    tank = net.add_population(3, flags=0, potential=[0, 0, 2**31 - 4], name="tank")
    net.connect(net["in"], tank, weight=[[0, 1, 1]])
    counts = np.zeros((2, 8, 1), int)
    counts[1] = 1
    net.run(1, {net["in"]: counts[:, :1]}, EVERYTHING)
    with raises(
        OverflowError, "neuron 2 of 'tank'", "step 3 of this run", "step 4 since", "trial 1"
    ):
        run(net, counts)
    assert net.step == 1
    result = net.run(2, record=EVERYTHING)
    assert result.potential[tank][1].tolist() == [[0, 1, 2**31 - 3]] * 2


@on_one
def test_values_near_the_limits_are_exact(one_device):
    low, high = -(2**31), 2**31 - 1
    fields = {
        "potential": [low, high, high, low, low],
        "threshold": [high, high, low, high, high],
        "negative_threshold": high,
        "leak": [low, high, 0, low, 0],
        "reset": [0, low, high, 0, 0],
        "flags": [14, 2, 3, 10, 1],
        "decay": [0, 0, 65535, 0, 65535],
        "refractory": high,
        "activity": [-(2**63), 2**63 - 1, 0, 0, 0],
    }
    counts, nothing = np.zeros((4, 1), int), [[]] * 4
    net = build(5, fields, nothing, 1, one_device, delivery="send")
    assert_agree(run(net, counts), simulate(5, fields, nothing, counts))


@on_one
def test_sums_past_64_bits_are_refused(one_device):
    net = build(1, {}, ([1] * 3, [0] * 3, [2**31 - 1] * 3, [1] * 3), 1, one_device)
    with raises(OverflowError, "64 bits"):
        run(net, np.full((2, 1), 2**31 - 1))
    assert net.step == 0


def test_one_pair_may_have_several_synapses():
    net = lif.Network("reference")
    source, cell = net.add_input(1), net.add_population(1, threshold=99)
    net.connect(source, cell, pre=0, post=0, weight=[3, 4], delay=[1, 2])
    result = net.run(3, {source: [[1], [0], [0]]}, "potential")
    assert result.potential[cell].tolist() == [[0], [3], [7]]


# Bad input

MISTAKES = [
    ("connect(i, p, pre=[0, 1], post=[0, 1], weight=1, delay=[1, 0])", "delay[1] is 0"),
    ("connect(i, p, pre=[0, 2, 3], post=[0, 1, 1], weight=1)", "pre[1] is 2"),
    ("connect(i, p, pre=[0, 1], post=[-1, 3], weight=1)", "post[0] is -1"),
    ("connect(i, p, pre=[0, 1], post=[0, 1], weight=[1, 0.5])", "weight[1] is 0.5"),
    ("connect(i, p, pre=[0, 1], post=[0, 1], weight=[1, 2**31])", "weight[1] is 2147483648"),
    ("connect(i, p, pre=[0, 1], post=[0, 1], weight=[1, 2**70])", "weight[1] is 1180591"),
    ("connect(i, p, pre=[0], post=[0], weight=np.float32(2**31))", "weight is 2147483648"),
    ("connect(i, p, pre=[0, 1], post=[0], weight=1)", "post has shape (1,)"),
    ("connect(i, p, pre=[0, 1], weight=1)", "both pre and post"),
    ("connect(i, p, weight=np.ones((3, 2)))", "shape (2, 3)"),
    ("connect(i, p, weight=[[0, 1, 2], [0, np.nan, 1.5]])", "weight[1, 1] is nan"),
    ("connect(i, p, weight=[[0, 1, 2], [0]])", "weight is not an array"),
    ("connect(i, p, weight=np.ones((2, 3)), delay=np.eye(2, 3))", "delay[0, 1] is 0"),
    ("connect(i, p, weight=np.zeros((2, 3)), delay=0)", "delay is 0"),
    ("connect(i, p, weight=np.ones((2, 3)), delay=2**30)", "longest delay"),
    ("connect(i, other, weight=np.ones((2, 3)))", "another network"),
    ("add_population(0)", "size is 0"),
    ("add_population(2, threshold=[1, 2, 3])", "threshold has shape (3,)"),
    ("add_population(2, flags=[1, 32])", "flags[1] is 32"),
    ("add_population(2, decay=65536)", "decay is 65536"),
    ("add_population(2, negative_threshold=-5)", "negative_threshold is -5"),
    ("add_population(2, activity=2.0**63)", "activity is 9.2"),
    ("add_input(2, name='population 0')", "already has"),
    ("run(-1)", "steps is -1"),
    ("run(2, {i: [[0, 0], [0, -1]]})", "inputs['input 0'][1, 1] is -1"),
    ("run(1, {i: [[0, np.inf]]})", "[0, 1] is inf"),
    ("run(3, {i: [[0, 0], [0, 0]]})", "(steps, size) = (3, 2)"),
    ("run(1, record=('volts',))", "'volts'"),
    ("__setattr__('delivery', 'post')", "'post'"),
    ("connect(p, i, weight=np.ones((3, 2)))", "target must be a lif.Population", TypeError),
    ("connect(i, p, pre=[0], post=[0], weight='1')", "whole numbers", TypeError),
    ("connect(i, p, weight=np.ma.masked_equal(np.eye(2, 3), 1))", "weight has masked", TypeError),
    ("run(1, {p: [[0, 0, 0]]})", "must be a lif.Input", TypeError),
    ("run(1, [[0, 0]])", "must map", TypeError),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[0])
@on_one
def test_a_mistake_is_named_and_changes_nothing(one_device, mistake):
    call, text, kind = (*mistake, ValueError)[:3]
    net, other = lif.Network(one_device), lif.Network(one_device).add_population(3)
    i, p = net.add_input(2), net.add_population(3, threshold=9)
    net.connect(i, p, pre=0, post=[0, 2], weight=4, delay=2)
    net.run(1, {i: [[1, 0]]}, "potential")
    before = repr(net)
    with raises(kind, text):
        eval(f"net.{call}", {"net": net, "i": i, "p": p, "other": other, "np": np})
    assert repr(net) == before
    assert net.run(2, record="potential").potential[p].tolist() == [[0, 0, 0], [4, 0, 4]]


@on_one
def test_arguments_are_copied(one_device):
    net, leak, weight = lif.Network(one_device), np.ones(1, np.int32), np.ones(1, np.int32)
    source, cells = net.add_input(1), net.add_population(1, threshold=9, leak=leak)
    net.connect(source, cells, pre=[0], post=[0], weight=weight)
    leak[0] = weight[0] = 0
    assert net.run(2, {source: [[True], [False]]}, "potential").potential[cells][1] == 3


@on_one
def test_a_terminal_gets_a_progress_bar(one_device, monkeypatch):
    tqdm = pytest.importorskip("tqdm")
    eager = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **k: eager(**k | {"delay": 0, "mininterval": 0}))
    monkeypatch.setattr(_engine, "_STRETCH_STEPS", 5)
    net = lif.Network(one_device)
    net.add_population(1)
    for terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda terminal=terminal: terminal
        net.run(10, record="potential")
        assert ("50%" in screen.getvalue()) == terminal
