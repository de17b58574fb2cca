"""The part of `numpy.lib` that gk has."""

import numpy as _numpy

from .. import _arguments
from . import stride_tricks as stride_tricks


def __getattr__(name: str) -> object:
    _arguments.lacking(__name__, lambda: _numpy.lib, name)
