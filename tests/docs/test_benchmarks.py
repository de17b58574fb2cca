"""The everyday benchmarks' kernels stay valid as the language changes."""

from pathlib import Path

import gk
import pytest
from harness import ROOT

SOURCES = sorted((ROOT / "benchmarks" / "everyday").glob("*.gk"))


def test_there_are_everyday_kernels() -> None:
    assert SOURCES


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_everyday_kernels_compile(path: Path) -> None:
    gk.load(path)
