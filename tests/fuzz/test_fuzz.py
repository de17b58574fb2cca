"""Random programs give the interpreter's answers on every device. Hypothesis shrinks a failure.

`campaign.py` runs the same generator for as long as you like.
"""

from compare import Case, driver
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

PROGRAMS = {"pocl": 20}  # it takes five times as long over a build as the others


class Drawn:
    """The generator's choices, made by Hypothesis."""

    def __init__(self, draw):
        self._draw = draw

    def below(self, count):
        return self._draw(st.integers(0, count - 1))

    def part(self, make):
        return self._draw(st.builds(lambda: make()))


@st.composite
def cases(draw):
    return Case(Drawn(draw))


def test_random_programs(real_device):
    compared = []

    @seed(driver(real_device))
    @settings(
        max_examples=PROGRAMS.get(driver(real_device), 100),
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def agrees(case):
        compared.append(case.check(real_device)[0])

    agrees()
    assert sum(map(bool, compared)) > len(compared) / 2, "most programs only fail their checks"
