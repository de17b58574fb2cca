"""Random programs give Python's answers on every device. Hypothesis shrinks a failure.

`campaign.py` runs the same generator for as long as you like.
"""

import contextlib

import gk
import harness
import pytest
from compare import REPORTS, Case
from drawing import examples, made_by
from hypothesis import assume, given


def _check_programs(device):
    judged = []

    @examples(25 if harness.is_thinned(device) else 100)
    @given(made_by(Case))
    def agrees(case):
        judged.append(case.check(device)["oracle"] > 0)

    agrees()
    assert sum(judged) > 0.7 * len(judged), "too few programs had values for the oracle to judge"


@pytest.mark.slow
def test_random_programs(real_device):
    _check_programs(real_device)


@pytest.mark.slow
@pytest.mark.skipif(not harness.selected(["reference"]), reason="it is not selected")
def test_random_programs_on_the_interpreter():
    _check_programs(gk.device("reference"))


@pytest.mark.slow
@pytest.mark.skipif(not harness.selected(["reference"]), reason="it is not selected")
@pytest.mark.filterwarnings("ignore:.*the first NaN")
@examples(50)
@given(made_by(Case))
def test_the_sanitizer_finds_no_race_where_there_is_none(case):
    assume(not case.is_rightly_refused)
    options = case.program.options | {"checks": True, "sanitize": True}
    with contextlib.suppress(*REPORTS):
        case.calls[0].run(gk.compile(case.program.source, **options), gk.device("reference"))
