"""Hypothesis compares every function of gk.np, and every method of an array, with NumPy's.

`GK_FUZZ_TIMES=10` draws ten times as many examples, from new seeds.
"""

import inspect
import os
import re
import types
from pathlib import Path

import gk
import harness
import numpy
import pytest
from gk import np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy_cases import CASES
from numpy_oracle import compare

TIMES = int(os.environ.get("GK_FUZZ_TIMES", 1))


def _runs():
    """The interpreter and the GPUs run every line, and the default CPU driver a sample of them."""
    for name in harness.selected(harness.devices()):
        device = harness.devices()[name]
        is_broad = name == "reference" or name.endswith("-gpu")
        if is_broad or device is harness.default_cpu():
            for k, line in list(enumerate(CASES))[:: 1 if is_broad or TIMES > 1 else 16]:
                is_quick = name == "reference" and k % 20 == 0
                marks = () if is_quick else pytest.mark.slow
                yield pytest.param(device, line, id=f"{name}-{k}-{line[:40]}", marks=marks)


@pytest.mark.parametrize(("on", "line"), list(_runs()))
def test_a_line_agrees_with_numpy(on, line):
    @settings(
        max_examples=4 * TIMES,
        derandomize=TIMES == 1,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        compare(line, data, on)

    check()


def public(module, prefix="np"):
    for name, value in vars(module).items():
        if isinstance(value, types.ModuleType) and not name.startswith("_"):
            if value.__name__.startswith("gk.np."):
                yield from public(value, f"{prefix}.{name}")
        elif name in getattr(module, "__all__", [name]) and not name.startswith("_"):
            yield f"{prefix}.{name}", value


def test_every_name_is_tested():
    """Random numbers and files cannot be compared line by line, so they have tests of their own."""
    here = Path(__file__).parent
    others = ("test_np_random.py", "test_np_interface.py")
    text = "\n".join([*CASES, *((here / name).read_text(encoding="utf-8") for name in others)])
    used = set(re.findall(r"\bnp(?:\.\w+)+", text))
    used |= {name.rpartition(".")[0] for name in used}
    assert [name for name, _ in public(np) if name not in used and ".random." not in name] == []
    methods = {name for name in dir(gk.zeros(1, device="reference")) if not name.startswith("_")}
    older = {"device", "item", "mT", "nbytes", "ndim", "size", "to_device"}
    assert methods - set(re.findall(r"(?<!np)\.(\w+)", "\n".join(CASES))) - older == set()


def _parameters(function):
    return list(inspect.signature(function).parameters.values())


def test_parameters_have_numpys_names_and_positions():
    """One may be missing, which is then a TypeError, but none may take another's position."""
    pairs = [(name, f, eval(name, {"np": numpy})) for name, f in public(np)]
    for name, method in vars(np.random.Generator).items():
        if not name.startswith("_"):
            pairs.append((name, method, getattr(numpy.random.Generator, name)))
    wrong = []
    for name, mine, theirs in pairs:
        if not inspect.isfunction(mine) or name == "np.arange":  # its first may be `stop`
            continue
        try:
            wanted = _parameters(theirs)
        except ValueError:  # an older NumPy has no signatures for functions in C
            continue
        is_open = any(p.kind is p.VAR_KEYWORD for p in wanted)
        for k, p in enumerate(_parameters(mine)):
            if p.kind is p.KEYWORD_ONLY:
                fits = is_open or p.name in [other.name for other in wanted]
            else:
                other = wanted[min(k, len(wanted) - 1)]
                fits = p.name == other.name or other.kind is p.POSITIONAL_ONLY
                fits = fits or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if not fits:
                wrong.append((name, p.name))
    assert wrong == []
