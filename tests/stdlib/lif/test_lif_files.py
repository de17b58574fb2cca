"""The saved form of a spiking network, whose every version must stay readable."""

import os

import numpy as np
import pytest
from gk.stdlib import lif
from harness import ROOT, raises
from numpy.testing import assert_array_equal
from spiking import EVERYTHING, on_one, simulate

DATA = ROOT / "tests" / "data"


@on_one
def test_a_file_of_version_1_still_opens(one_device):
    """Two trials, saved after 3 steps with spikes in flight and both timers running."""
    net = lif.load(DATA / "lif_version_1.npz", one_device)
    assert (net.batch, net.step) == (2, 3)
    assert [(g.name, g.size) for g in net.inputs] == [("eyes", 2)]
    assert [(g.name, g.size, g.scale) for g in net.populations] == [("a", 2, 1), ("β", 1, 1)]
    fields = {
        "potential": [3, -4, 0],
        "threshold": [10, 12, 5],
        "negative_threshold": [9, 9, 30000],
    }
    fields |= {"leak": [1, 1, 0], "reset": [2, 2, 0], "flags": [1, 14, 14], "activity": [0, -6, 0]}
    fields |= {"decay": [0, 9000, 0], "refractory": [3, 0, 0]}
    synapses = [3, 4, 4, 0, 1], [0, 0, 1, 2, 2], [8, -3, 11, 3, 4], [1, 4, 2, 3, 3]
    counts = np.zeros((2, 15, 2), int)
    counts[:, :3] = [[[1, 0], [2, 1], [1, 2]], [[0, 3], [1, 0], [3, 1]]]
    result = net.run(12, record=EVERYTHING)
    for trial in range(2):
        want = simulate(3, fields, synapses, counts[trial])
        for name in EVERYTHING:
            got = np.hstack([getattr(result, name)[group][trial] for group in net.populations])
            assert_array_equal(got, want[name][3:])
    net.reset()
    assert net.run(1, record=EVERYTHING).pre_impact[net["a"]].tolist() == [[[3, -4]]] * 2


def test_saving_writes_version_1(tmp_path):
    lif.load(DATA / "lif_version_1.npz", "reference").save(tmp_path / "no suffix")
    with np.load(DATA / "lif_version_1.npz") as old, np.load(tmp_path / "no suffix") as new:
        assert old.files == new.files
        for name in old.files:
            assert_array_equal(new[name], old[name], name, strict=True)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"version": 2}, "version 2"),
        ({"format": None}, "not written by"),
        ({"population.0.leak": None}, "population.0.leak"),
        ({"population.0.leak": np.array([1, 1], object)}, "allow_pickle"),
        ({"projection.0.post": [0, 0, 2]}, "post[2] is 2"),
        ({"projection.0.source": "ears"}, "'ears'"),
        ({"state.potential": np.zeros((3, 3))}, "state.potential has shape"),
        ({"state.arriving": np.zeros((2, 5, 3))}, "state.arriving has shape"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, text):
    with np.load(DATA / "lif_version_1.npz") as file:
        entries = {
            name: value for name, value in (dict(file) | change).items() if value is not None
        }
    np.savez(tmp_path / "bad.npz", **entries)
    with raises(ValueError, "bad.npz", text):
        lif.load(tmp_path / "bad.npz", "reference")


def test_a_cut_file_is_refused(tmp_path):
    (tmp_path / "cut.npz").write_bytes((DATA / "lif_version_1.npz").read_bytes()[:-99])
    with raises(ValueError, "cut.npz", "not a whole"):
        lif.load(tmp_path / "cut.npz", "reference")


@pytest.mark.parametrize(
    ("mark", "offset", "flipped"),
    [
        (b"NUMPY", 7, 4),  # the length of an array's header
        (b"<i4", 2, 6),  # its dtype
        (b"}", 0, 6),
        (b"PK\1\2", 8, 1),  # whether an entry is encrypted
        (b"PK\1\2", 10, 12),  # its compression
        (b"PK\5\6", 19, 1),  # where the directory is
    ],
)
def test_a_damaged_byte_is_refused(tmp_path, mark, offset, flipped):
    net, path = lif.Network("reference"), tmp_path / "net.npz"
    net.add_population(5000, threshold=np.arange(5000))  # more than zipfile reads ahead
    net.save(path)
    data = bytearray(path.read_bytes())
    start = data.index(b"0.threshold")
    data[data.index(mark, start) + offset] ^= flipped
    path.write_bytes(data)
    with raises(ValueError, "net.npz"):
        lif.load(path, "reference")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.npz").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with raises(OSError, "No space"):
        lif.Network("reference").save(tmp_path / "net.npz")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"net.npz": b"old"}
    with raises(FileNotFoundError, "net.npz"):
        lif.Network("reference").save(tmp_path / "missing" / "net.npz")
