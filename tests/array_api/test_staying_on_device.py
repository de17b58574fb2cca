"""Nested sequences of arrays are joined on the device, and implicit downloads can be found."""

import copy
import pickle
import threading

import gk
import gk.array_api as xp
import numpy as np
import pytest
from harness import assert_same, raises

NESTED = [
    "[a, b]",
    "(a, b * 2, a)",
    "[[a, b], (b, a)]",
    "[a[0], 2.5, b[1]]",
    "[[a[0], 1], [0, a[1] + 1]]",
    "[a, [7, 8, 9]]",
    "[np.arange(3, dtype='i1'), a]",
    "[[1, 2, 3], [True, a[2], np.float32(0.5)]]",
    "[*range(40), a[1], *range(3)]",
    "[a > 1, [True, False, True]]",
    "[a[0], 1j]",
    "[a[:0], []]",
    "[[a]]",
]


@pytest.mark.parametrize("code", NESTED)
def test_nested_sequences_are_as_in_numpy(code):
    hosts = {"a": np.array([1, 2, 3], np.int16), "b": np.array([4, 5.5, 6], np.float32)}
    mine = {name: gk.asarray(host, device="reference") for name, host in hosts.items()}
    for make in (xp.asarray, gk.asarray):
        for dtype in (None, np.complex64) + (np.int32,) * ("j" not in code):
            with gk.no_transfers():
                got = make(eval(code, {"np": np, **mine}), dtype=dtype)
            want = np.asarray(eval(code, {"np": np, **hosts}), dtype)
            assert (got.device, got.dtype) == (mine["a"].device, want.dtype)
            assert_same(got, want)


def test_joining_downloads_nothing_and_copies(real_device, monkeypatch):
    a = gk.asarray([1.0, 2.0], device=real_device)
    with monkeypatch.context() as patch:
        for way in ("read", "wait"):
            patch.setattr(type(real_device._backend.queue), way, None)
        joined = xp.asarray([a, [a[1], 5]])
        a[...] = [a[1], a[0]]
    assert_same((joined, a), ([[1, 2], [2, 5]], [2, 1]))


def test_joining_is_recorded(real_device):
    a = gk.asarray([1.0, 2.0], device=real_device)
    with gk.record(real_device) as graph:
        joined = xp.asarray([a[1], 3.0, a[0]])
    a += 10
    graph.replay()
    assert_same(joined, [12, 3, 11])


def test_joining_moves_arrays_to_the_device_asked_for(real_device):
    a = gk.asarray([1, 2], device="reference")
    joined = xp.asarray([a, a], device=real_device)
    assert joined.device is real_device
    assert_same(joined, [[1, 2], [1, 2]])


def test_bad_nested_sequences():
    a = gk.asarray([1, 2], np.uint8, device="reference")
    with raises(ValueError, "one shape", "(2,)", "()"):
        xp.asarray([a, a[0]])
    with raises(ValueError, "copy=False"):
        xp.asarray([a], copy=False)
    with raises(TypeError, "c128"):
        xp.asarray([a * np.complex128(1)], dtype=xp.float32)
    with raises(ValueError, "300"):
        a[...] = [a[0], 300]
    with raises(TypeError, "f64"):
        a[...] = [a[0] / np.float64(2), 1]
    endless = [a]
    endless.insert(0, endless)
    with raises(ValueError, "nested"):
        xp.asarray(endless)
    assert_same(a, [1, 2])


IMPLICIT = [
    "np.asarray(x)",
    "np.sin(x)",
    "np.exp(x[0] + 1)",
    "np.concatenate([x, x])",
    "np.array([x[0], x[1]])",
    "host.__iadd__(x)",
    "host.__setitem__(..., x)",
    "xp.linalg.inv(xp.reshape(x[:1], (1, 1)))",
]


@pytest.mark.parametrize("code", IMPLICIT)
def test_an_implicit_download_is_an_error(code):
    names = {"np": np, "xp": xp, "host": np.zeros(2)}
    names["x"] = xp.asarray([1.0, 2.0], device="reference")
    with raises(gk.Error, "no_transfers", "float64", "to_numpy"), gk.no_transfers():
        eval(code, names)
    eval(code, names)


def test_scipy_is_found_out():
    linalg = pytest.importorskip("scipy.linalg")
    with gk.no_transfers(), raises(gk.Error, "no_transfers"):
        linalg.expm(xp.eye(2, device="reference"))


def test_explicit_downloads_and_single_numbers_are_allowed(real_device):
    x, host = xp.asarray([1.0, 2.0], device=real_device) + 0, np.zeros(2)
    with gk.no_transfers():
        gk.copy(host, x)
        copies = [gk.to_numpy(x), x.tolist(), host, np.from_dlpack(x, device="cpu", copy=True)]
        moved = [
            x.to_device("reference"),
            pickle.loads(pickle.dumps(x)),
            copy.copy(x),
            host + x - x,
        ]
        assert (float(x[1]), bool(xp.any(x)), x[0].item(), str(x)) == (2, True, 1, "[1. 2.]")
        assert (x[x > 1].shape, [5, 6][xp.argmax(x)], f"{x[0]:.1f}") == ((1,), 6, "1.0")
    assert [np.asarray(each).tolist() for each in copies + moved] == [[1, 2]] * 8
    with raises(TypeError, "to_numpy", "list"):
        gk.to_numpy([1])


def test_the_rule_is_for_one_thread_and_nests():
    x, seen = xp.arange(2, device="reference"), []
    entered = threading.Event()
    other = threading.Thread(target=lambda: entered.wait() and seen.append(np.asarray(x).tolist()))
    other.start()
    with gk.no_transfers():
        with gk.no_transfers():
            entered.set()
            other.join()
        with pytest.raises(gk.Error):
            np.asarray(x)
    assert seen == [np.asarray(x).tolist()]
