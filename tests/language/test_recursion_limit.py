"""The checker needs a high recursion limit, and leaves the process with the limit that it had."""

import sys
from concurrent.futures import ThreadPoolExecutor

import gk
import pytest
from gk.dsl.passes import preflight

DEEP = "kernel f(x: int) -> int:\n    return " + "(1 + " * 90 + "x" + ")" * 90


@pytest.fixture(autouse=True)
def a_known_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1234)
    yield
    sys.setrecursionlimit(limit)


def test_after_deep_programs_in_several_threads():
    def run(x):
        return gk.compile(f"{DEEP} + {x}", device="reference").f(x)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [90 + 2 * x for x in range(8)]
    assert sys.getrecursionlimit() == 1234


def test_after_an_error():
    with pytest.raises(gk.CompileError):
        gk.compile(DEEP + " + unknown", device="reference")
    assert sys.getrecursionlimit() == 1234


def test_a_limit_that_is_set_meanwhile_stays(monkeypatch):
    def set_limit(kernel):
        sys.setrecursionlimit(4321)
        return kernel

    monkeypatch.setattr(preflight, "hoist_checks", set_limit)
    gk.compile("kernel f(x: int) -> int:\n    return x + 4321", device="reference")
    assert sys.getrecursionlimit() == 4321
