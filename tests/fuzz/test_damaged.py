"""A damaged program compiles or gets a CompileError, and nothing else happens."""

import pytest
from damage import corpus, damaged, outcome
from drawing import examples, made_by
from hypothesis import given


@pytest.mark.slow
def test_damaged_programs():
    outcomes = []

    @examples(300)
    @given(made_by(damaged))
    def survives(case):
        outcomes.append(outcome(*case))

    survives()
    assert len(corpus()) > 100
    assert 0.03 < sum(outcomes) / len(outcomes) < 0.7, "the damage is too heavy or too light"
