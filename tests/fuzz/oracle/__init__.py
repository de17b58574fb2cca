"""Runs a generated program as Python on NumPy. It imports nothing from gk.

Python's parser reads the text, Python runs the statements, and NumPy does the arithmetic, the
broadcasting and the views. The modules here add only what docs/language.md and docs/numerics.md
say that Python would not do, and only for the part of the language that the generator writes.
"""

import numpy as np

from . import arithmetic, storage
from .arithmetic import Unspecified
from .reductions import Loops
from .scalars import types
from .translate import translate

__all__ = ["FAILURES", "Oracle", "Unspecified"]

FAILURES = (IndexError, AssertionError, ValueError)  # how a program fails one of its checks


class Oracle:
    def __init__(self, source, precision="single"):
        self._code, self._precision = translate(source), precision

    def run(self, *args, uniforms=None, region=None):
        """Calls the kernel `run`, which writes NumPy arguments in place, and gives its results.

        Raises one of `FAILURES`, or `Unspecified` if the manual does not define the result's bits.
        """
        names = {"__builtins__": {"__build_class__": __build_class__}, "__name__": "program"}
        names |= types(self._precision) | arithmetic.NAMES | storage.NAMES | Loops(region).names()
        with np.errstate(all="ignore"):
            exec(self._code, names)
            names |= uniforms or {}
            results = names["run"](*args)
        return results if isinstance(results, tuple) else () if results is None else (results,)
