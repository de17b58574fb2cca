"""A short run of derivative_checks.py."""

from collections import Counter

import gk
import harness
import pytest
from derivative_checks import HardCheck, check


@pytest.mark.slow
@pytest.mark.skipif(not harness.selected(["reference"]), reason="it is not selected")
def test_derivatives_of_random_programs_on_the_interpreter():
    counts = Counter()
    for seed in range(100):
        check(seed, gk.device("reference"), counts)
    assert counts["agrees"] > 55 and counts["refused"] < 5 and counts["differences"] > 500, counts


@pytest.mark.slow
def test_derivatives_of_hard_programs(real_device):
    counts = Counter()
    for seed in range(3 if harness.is_thinned(real_device) else 8):
        check(seed, real_device, counts, HardCheck)
    assert set(counts) == {"agrees", "differences"}, counts
