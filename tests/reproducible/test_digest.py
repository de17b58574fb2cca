"""Every device against digest.txt, which is what `examples/digest.py --device cuda` printed."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT

RECORDED = Path(__file__).with_name("digest.txt").read_text(encoding="utf-8").splitlines()[1:]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "digest.py"))


@pytest.mark.slow
def test_the_digest_is_the_gpus(example, real_device, capsys):
    assert example["main"](["--device", str(real_device)]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == RECORDED


def test_a_digest_tells_all_bits_apart_but_those_of_a_nan(example):
    def digest(*bits):
        return example["digest"]([np.uint32(bits).view(np.float32)])

    assert digest(0x7FC00000, 0) == digest(0xFFC00001, 0)
    assert len({digest(0), digest(1), digest(1 << 31), digest(0x7F800000), digest(0x7FC00000)}) == 5


def test_devices_that_differ_are_a_failure(example, capsys, monkeypatch):
    answers = iter([{"exp": "a", "psf": "b"}, {"exp": "a", "psf": "c"}])
    monkeypatch.setitem(example["main"].__globals__, "digests", lambda device: next(answers))
    assert example["main"](["--device", "reference"] * 2) == 1
    assert capsys.readouterr().out.splitlines()[2:] == ["exp      a", "psf      b c DIFFERENT"]
