"""Graphs from NIR, against a NumPy run that applies each node in turn."""

import os
from pathlib import Path

import numpy as np
import pytest
from gk.stdlib import lif
from harness import raises
from numpy.testing import assert_array_equal
from spiking import on_one

nir = pytest.importorskip("nir")
pytest.importorskip("scipy")


def data(name):
    if not os.environ.get("GK_TEST_DATA"):
        pytest.skip("GK_TEST_DATA is not set")
    return Path(os.environ["GK_TEST_DATA"], name)


def graph(nodes, edges):
    return nir.NIRGraph(nodes, edges, type_check=False)


def chain(shape, *nodes):
    named = {"input": nir.Input(np.array(shape))} | {str(k): n for k, n in enumerate(nodes)}
    return graph(named, list(zip(named, list(named)[1:], strict=False)))


def neurons(*shape, threshold=1.0):
    return nir.IF(np.ones(shape), np.full(shape, threshold))


def windows(x, size, stride, padding, dilation=(1, 1)):
    """[..., channel, y, x] as [..., channel, y, x, dy, dx]."""
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(p, p) for p in padding])
    reach = [d * (k - 1) + 1 for k, d in zip(size, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(-2, -1))
    return view[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def apply(node, x, weight=None):
    """A linear node on [steps, ...], with no bias."""
    if isinstance(node, nir.Flatten):
        return x.reshape(len(x), -1)
    if isinstance(node, nir.SumPool2d | nir.AvgPool2d):
        seen = windows(x, node.kernel_size, node.stride, node.padding)
        return (np.sum if isinstance(node, nir.SumPool2d) else np.mean)(seen, axis=(-2, -1))
    weight = node.weight if weight is None else weight
    if weight.ndim == 2:
        return x @ weight.T
    seen = windows(x, weight.shape[2:], node.stride, node.padding, node.dilation)
    parts = zip(np.split(seen, node.groups, 1), np.split(weight, node.groups), strict=True)
    return np.hstack([np.einsum("tcyxij,ocij->toyx", s, w, optimize=True) for s, w in parts])


def run_cnn(cnn, x, bits=None):
    """Each layer's spikes, with no delay between layers. With `bits`, as the docs quantise it."""
    layers, scale = {}, 1.0
    for name in map(str, range(13)):
        node = cnn.nodes[name]
        if isinstance(node, nir.IF):
            v, spikes = np.zeros(x.shape[1:]), np.zeros(x.shape)
            for t in range(len(x)):
                v += x[t]
                spikes[t] = v >= np.floor(scale) + 1 if bits else v > 1
                v[spikes[t] != 0] = 0
            x, layers[name] = spikes, spikes.reshape(len(x), -1) != 0
        elif bits and hasattr(node, "weight"):
            weight = node.weight.astype(float)
            scale = (2 ** (bits - 1) - 1) / np.abs(weight).max()
            x = apply(node, x, np.rint(weight * scale))
        else:
            x = apply(node, x)
    return layers


@on_one
@pytest.mark.parametrize(("bits", "agreement"), [(16, 0.98), (8, 0.5)])
def test_a_trained_convolutional_network(one_device, bits, agreement):
    cnn, steps = nir.read(data("cnn_sinabs.nir")), 100
    spikes = np.random.default_rng(0).random((steps + 5, 2, 34, 34)) < 0.05
    net = lif.from_nir(data("cnn_sinabs.nir"), weight_bits=bits, device=one_device)
    assert [group.name for group in net.populations] == ["1", "3", "6", "10", "12"]
    result = net.run(steps + 5, {net["input"]: spikes.reshape(steps + 5, -1)})
    quantised, exact = (run_cnn(cnn, spikes[:steps] * 1.0, b) for b in (bits, None))
    for depth, group in enumerate(net.populations, 1):
        assert quantised[group.name].any()
        assert_array_equal(result.spikes[group][depth : depth + steps], quantised[group.name])
    a, b = (np.hstack(list(layers.values())) for layers in (quantised, exact))
    shared, counts = (a & b).sum() / b.sum(), [x["12"].sum(0) for x in (quantised, exact)]
    print(f"{bits} bits: {shared:.2%} of {b.sum()} spikes; output counts {counts}")
    assert shared > agreement


@on_one
def test_a_lif_neuron_spikes_with_its_exact_trace(one_device):
    given, volts, fired = np.loadtxt(data("lif_exact.csv"), delimiter=",").T
    net = lif.from_nir(data("lif_norse.nir"), 1e-4, device=one_device)
    result = net.run(1000, {net["input"]: given[:, None]}, ("spikes", "potential"))
    cell = net["1"]
    assert_array_equal(np.flatnonzero(result.spikes[cell]) - 1, np.flatnonzero(fired))
    # Up to the first spike, after which the trace keeps what arrives in the rest of the step.
    assert np.allclose(result.potential[cell][1:461, 0] / cell.scale, volts[:460], atol=1e-5)


def conv(shape, stride, padding, dilation, groups):
    rng = np.random.default_rng(1)
    weight, bias = rng.normal(size=shape), rng.normal(size=shape[0])
    return nir.Conv2d((7, 8), weight, stride, padding, dilation, groups, bias)


def pool(kind, size, stride, padding):
    return kind(*map(np.array, (size, stride, padding)))


@on_one
@pytest.mark.parametrize(
    "nodes",
    [
        [conv((6, 2, 3, 2), (2, 1), (1, 2), (1, 2), 2)],
        [
            pool(nir.AvgPool2d, (2, 3), (1, 2), (1, 0)),
            conv((2, 4, 1, 1), (1, 1), (0, 0), (1, 1), 1),
        ],
        [
            pool(nir.SumPool2d, (2, 2), (2, 2), (0, 0)),
            nir.Flatten({"input": np.array([4, 3, 4])}, 0),
            nir.Linear(np.random.default_rng(2).normal(size=(5, 48))),
        ],
    ],
)
def test_linear_nodes(one_device, nodes):
    x = want = np.random.default_rng(3).integers(0, 3, (1, 4, 7, 8))
    for node in nodes:
        want = apply(node, want)
    bias = nodes[-1].bias[:, None, None] if hasattr(nodes[-1], "bias") else 0
    cells = neurons(*want.shape[1:], threshold=500)
    net = lif.from_nir(chain((4, 7, 8), *nodes, cells), weight_bits=20, device=one_device)
    result = net.run(2, {net["input"]: [x.ravel(), 0 * x.ravel()]}, "potential")
    (group,) = net.populations
    assert np.allclose(
        result.potential[group][1] / group.scale, (want + 2 * bias).ravel(), atol=1e-3
    )


@on_one
def test_same_padding(one_device):
    potentials = []
    for padding in ("same", (1, 2)):
        nodes = conv((2, 1, 3, 3), 1, padding, (1, 2), 1), neurons(2, 7, 8, threshold=500)
        net = lif.from_nir(chain((1, 7, 8), *nodes), device=one_device)
        result = net.run(2, {net["input"]: np.arange(112).reshape(2, 56) % 3}, "potential")
        potentials.append(result.potential[net["1"]])
    assert_array_equal(*potentials)


@on_one
def test_delays_recurrence_and_firing_only_above_the_threshold(one_device):
    nodes = {
        "in": nir.Input(np.array([2])),
        "wait": nir.Delay(np.array([0.0, 0.3])),
        "cells": neurons(2),
        "back": nir.Linear(np.array([[0, 0], [0.5, 0]])),
        "out": nir.Output(np.array([2])),
    }
    edges = [("in", "wait"), ("wait", "cells"), ("cells", "back"), ("back", "cells")]
    net = lif.from_nir(graph(nodes, [*edges, ("cells", "out")]), 0.1, device=one_device, batch=2)
    counts = np.zeros((2, 8, 2), int)
    counts[0, 0], counts[1, 0] = [2, 1], [1, 1]
    events = net.run(8, {net["in"]: counts}, "events").events[net["cells"]]
    assert np.transpose(events).tolist() == [[0, 1, 0], [0, 4, 1]]


@on_one
def test_a_lif_node_follows_its_equation(one_device):
    tau, r, rest, threshold = np.array([[0.01, 0.2], [2, 0.5], [-0.2, 0.3], [50, 50]])
    cells = nir.LIF(tau, r, rest, threshold)
    weight, bias = np.array([[1.0], [-3.0]]), np.array([0.1, 0.4])
    net = lif.from_nir(chain((1,), nir.Affine(weight, bias), cells), 1e-3, device=one_device)
    result = net.run(300, {net["input"]: np.ones((300, 1))}, "potential")
    t = np.arange(300)[:, None] * 1e-3
    want = (rest + r * bias) * -np.expm1(-(t + 1e-3) / tau) + r * weight.T * -np.expm1(-t / tau)
    assert np.allclose(result.potential[net["1"]] / net["1"].scale, want, atol=2e-3)


ONE = np.ones(2)


@pytest.mark.parametrize(
    ("nodes", "text"),
    [
        ([nir.CubaLIF(ONE, ONE, ONE, ONE, ONE)], "node '0' is a CubaLIF"),
        ([neurons(2), nir.LI(ONE, ONE, ONE)], "node '1' is a LI,"),
        ([nir.LIF(ONE, ONE, ONE, ONE)], "needs dt"),
        ([nir.Delay(ONE), neurons(2)], "needs dt"),
        ([nir.Linear(np.ones((2, 3))), neurons(2)], "node '0' does not fit"),
        ([neurons(3)], "node '0' does not fit"),
        ([*[nir.Linear(np.eye(2) * 1e300)] * 2, neurons(2)], "node '2' reach inf"),
        ([nir.Linear(np.eye(2) * 1e-320), neurons(2, threshold=0.0)], "no scale"),
        ([nir.Linear(np.full((2, 2), np.nan)), neurons(2)], "not finite"),
        ([neurons(2), nir.Linear(np.eye(2)), nir.Output(np.array([2]))], "reads the Linear '1'"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(nodes, text):
    with raises(ValueError, text):
        lif.from_nir(chain((2,), *nodes), device="reference")


@pytest.mark.parametrize(
    ("node", "change", "text"),
    [
        (nir.Affine(np.ones((2, 8)), ONE), {"bias": np.ones(3)}, "3 biases for 2 outputs"),
        (conv((2, 2, 1, 1), 1, 0, 1, 1), {"bias": np.ones(3)}, "3 biases for 2 outputs"),
        (conv((3, 1, 1, 1), 1, 0, 1, 1), {"groups": 2}, "3 outputs in 2 groups"),
        (pool(nir.SumPool2d, (2, 2), (1, 0), (0, 0)), {}, "stride = 0"),
    ],
)
def test_a_node_whose_fields_disagree_is_named(node, change, text):
    vars(node).update(change)
    with raises(ValueError, "node '0'", text):
        lif.from_nir(chain((2, 7, 8), node, neurons(2)), device="reference")


@pytest.mark.parametrize(
    ("dt", "error", "text"),
    [
        ("1 ms", TypeError, "dt must be a number"),
        (10**400, ValueError, "finite"),
        (1e-320, ValueError, "node '0' has a delay of inf steps"),
    ],
    ids=["text", "huge", "tiny"],
)
def test_a_step_that_cannot_be_used_is_refused(dt, error, text):
    with raises(error, text):
        lif.from_nir(chain((2,), nir.Delay(np.ones(2)), neurons(2)), dt, device="reference")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dt", [np.float32(0.5), np.array(0.5), 1])
def test_a_step_is_any_kind_of_number(dt):
    net = lif.from_nir(chain((2,), nir.Delay(np.ones(2)), neurons(2)), dt, device="reference")
    assert "2 synapses" in repr(net)


def test_a_file_that_holds_no_graph_is_named(tmp_path):
    import h5py

    path = tmp_path / "net.nir"
    with raises(FileNotFoundError, "net.nir"):
        lif.from_nir(path)
    path.write_text("text")
    with raises(ValueError, "net.nir", "signature"):
        lif.from_nir(path)
    h5py.File(path, "w").close()
    with raises(ValueError, "net.nir", "'node'"):
        lif.from_nir(path)
    nir.write(path, chain((2,), neurons(2)))
    with h5py.File(path, "r+") as file:
        file["node/nodes/0/type"][()] = "Novel"
    with raises(ValueError, "net.nir", "nodes"):
        lif.from_nir(path)


def test_a_cycle_needs_a_neuron():
    looped = chain((2,), nir.Linear(np.eye(2)), neurons(2))
    looped.edges.append(("0", "0"))
    with raises(ValueError, "cycle"):
        lif.from_nir(looped, device="reference")
