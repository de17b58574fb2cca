"""A short run of derivative_checks.py."""

from collections import Counter

import gk
import harness
import pytest
from derivative_checks import check


@pytest.mark.slow
@pytest.mark.skipif(not harness.selected(["reference"]), reason="it is not selected")
def test_derivatives_of_random_programs_on_the_interpreter():
    counts = Counter()
    for seed in range(100):
        check(seed, gk.device("reference"), counts)
    assert counts["agrees"] > 55 and counts["refused"] < 5 and counts["differences"] > 500, counts
