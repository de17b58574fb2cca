"""How `contract=True` reaches a module. programs/arithmetic/contract.gk tests the rule itself."""

import pickle

import gk
import numpy as np
from gk.cli import main
from harness import ROOT, assert_same, raises

SOURCE = """
from std.math import erfc, tan

def residue(x: f32) -> f32:
    return x * x - 1

kernel apply(x: f32[n], f: const) -> f32[n]:
    return f(x)

kernel own(x: f32[n]) -> f32[n]:
    return residue(x)

kernel library(x: f32[n]) -> (f32[n], f32[n], c64[n], f32):
    return tan(x), erfc(x), complex(x, x / 3) / complex(1 - x, x), var(x)
"""
X = np.full(3, 1 + 2**-13, np.float32)
ROUNDED, FUSED = X * X - 1, np.float32(np.float64(X) ** 2 - 1)


def test_both_settings_share_a_cache(device):
    for contract, want in [(False, ROUNDED), (True, FUSED), (False, ROUNDED)]:
        assert_same(gk.compile(SOURCE, contract=contract, device=device).own(X), want)


def test_the_library_is_not_contracted():
    x = np.linspace(-3, 3, 500, dtype=np.float32)
    got, want = (gk.compile(SOURCE, contract=c, device="reference").library(x) for c in (1, 0))
    assert_same(got, tuple(map(np.asarray, want)))


def test_a_pickle_keeps_the_option():
    module = gk.compile(SOURCE, contract=True, device="reference")
    assert_same(pickle.loads(pickle.dumps(module)).own(X), FUSED)


def test_a_pickle_from_before_the_option_has_it_off():
    stored = pickle.loads((ROOT / "tests/data/pickles_version_1.pickle").read_bytes())
    assert "fma(" not in stored["module"].shift.dump(np.arange(3.0), target="ir")


def test_a_def_needs_a_module_with_the_same_setting():
    plain, fused = (gk.compile(SOURCE, contract=c, device="reference") for c in (False, True))
    with raises(TypeError, "contract=True", "contract=False"):
        plain.apply(X, fused.residue)


def test_operations_around_a_def_are_not_contracted(device):
    residue, x = gk.compile(SOURCE, contract=True).residue, gk.asarray(X, device=device)
    assert_same(residue(x) - (x * x - 1), FUSED - ROUNDED)


def test_the_command(tmp_path, capsys):
    file = tmp_path / "f.gk"
    file.write_text("kernel f(x: f32) -> f32:\n    return x * x - 1\n")
    for flags in ([], ["--contract"]):
        main(["dump", str(file), "--target", "ir", *flags])
        assert ("fma(" in capsys.readouterr().out) == bool(flags)
        main(["run", str(file), "f", f"x={1 + 2**-13}", "--device", "reference", *flags])
        assert ("0.00024415" in capsys.readouterr().out) == bool(flags)
