"""Checking a program for the reference interpreter, with the verifier on."""

import textwrap

import gk
import pytest
from gk.dsl import program
from gk.dsl.signature import Options
from gk.dsl.verify import verify
from harness import ROOT


@pytest.fixture
def verified(monkeypatch):
    """Every kernel that a test makes goes through the verifier."""
    hoist = program.hoist_checks
    monkeypatch.setattr(program, "hoist_checks", lambda kernel: verify(kernel) or hoist(kernel))


def load(text, **options):
    return gk.compile(textwrap.dedent(text), device="reference", **options)


def body_of(text, *args):
    checked = program.Program.from_text(
        textwrap.dedent(text), "t", Options(), ROOT / "stdlib", None
    )
    return checked.specialise("f", args).body
