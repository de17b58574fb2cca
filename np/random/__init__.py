"""`numpy.random`, on the counter-based generator of `std.random`.

The distributions are NumPy's, but the numbers that a seed gives are not.
"""

# ruff: noqa: F403

import numpy as _numpy

from .. import _arguments
from ._generator import Generator as Generator
from ._generator import default_rng as default_rng
from ._legacy import *


def __getattr__(name: str) -> object:
    _arguments.lacking(__name__, lambda: _numpy.random, name)
