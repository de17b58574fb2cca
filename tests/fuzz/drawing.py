"""Lets Hypothesis make a fuzzer's random choices, so that Hypothesis can shrink a failure.

The tests are seeded and short. `GK_FUZZ_TIMES=100` runs them that many times as long, on new seeds.
"""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

TIMES = int(os.environ.get("GK_FUZZ_TIMES", "1"))


class Drawn:
    def __init__(self, draw):
        self._draw = draw

    def below(self, count):
        return self._draw(st.integers(0, count - 1))

    def part(self, make):
        return self._draw(st.builds(lambda: make()))


@st.composite
def made_by(draw, make):
    return make(Drawn(draw))


def examples(count):
    return settings(
        max_examples=count * TIMES,
        derandomize=TIMES == 1,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
