"""What the first release pickled still opens.

The module in the file was compiled with `precision="double"` and `constants={"SCALE": 3}`, and its
uniform was set to 0.5. It has a kernel and a constant that later releases refuse.
"""

import pickle

import gk
import numpy as np
import pytest
from gk.stdlib import psf
from harness import ROOT, assert_same, raises


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((ROOT / "tests/data/pickles_version_1.pickle").read_bytes())


def test_a_module_and_its_parts(stored):
    module, x = stored["module"], np.arange(3.0)
    assert (module.SCALE, module.offset) == (3, 0.5)
    assert_same(module.shift(x), 3 * x + 0.5)
    assert_same(stored["kernel"](x), 3 * x + 0.5)
    assert_same(stored["function"](x), 2 * x)


def test_a_kernel_that_is_now_refused_says_so_when_it_is_called(stored):
    with raises(gk.CompileError, "stored.gk:17", "only rebinds the name `y`"):
        stored["module"].lost(np.ones(3))


def test_structs(stored):
    assert (stored["struct"].a, stored["struct"].b) == (1.5, 7)
    assert stored["struct_class"](2).b == 7
    assert stored["struct_class"].dtype == stored["module"].Pair[np.float32].dtype


def test_arrays(stored):
    assert_same(stored["array"], np.arange(6, dtype=np.int16).reshape(2, 3))
    assert float(stored["element"]) == 2
    assert np.asarray(stored["records"]).tolist() == [(1, 2), (3, 4)]


def test_a_table_a_domain_and_a_device(stored):
    weights = psf.gaussian(2.0, radius=2, phases=2).weights
    np.testing.assert_allclose(stored["table"].weights, weights, rtol=1e-6)
    assert stored["domain"].point(1.1, 2.1) == np.s_[2:3, 2:3]
    assert stored["device"] == gk.device("reference")
