"""Loads a program for the reference interpreter, or gives the IR of its kernel `f`."""

import textwrap

import gk
from gk.dsl import program
from gk.dsl.signature import Options
from harness import ROOT


def load(text, **options):
    return gk.compile(textwrap.dedent(text), device="reference", **options)


def body_of(text, *args):
    checked = program.Program.from_text(
        textwrap.dedent(text), "t", Options(), ROOT / "stdlib", None
    )
    return checked.specialise("f", args).body
