"""Random programs give the interpreter's answers on every device. Hypothesis shrinks a failure.

`campaign.py` runs the same generator for as long as you like.
"""

from compare import Case, driver
from drawing import examples, made_by
from hypothesis import given

PROGRAMS = {"pocl": 25}  # it takes four times as long over a build as the others


def test_random_programs(real_device):
    compared = []

    @examples(PROGRAMS.get(driver(real_device), 100))
    @given(made_by(Case))
    def agrees(case):
        compared.append(case.check(real_device)[0])

    agrees()
    assert sum(map(bool, compared)) > len(compared) / 2, "most programs only fail their checks"
