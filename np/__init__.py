"""NumPy's names and signatures on `gk.Array`: write `from gk import np` for `import numpy as np`.

This is a thin layer over `gk.array_api`, so operations are lazy and fuse. See docs/numpy.md.
"""

# ruff: noqa: F403

from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

import numpy as _numpy

from . import _arguments
from . import fft as fft
from . import lib as lib
from . import linalg as linalg
from . import random as random
from ._creation import *
from ._elementwise import *
from ._host import *
from ._numerics import *
from ._padding import *
from ._products import *
from ._reductions import *
from ._selection import *
from ._shapes import *
from ._sorting import *
from ._statistics import *
from ._types import *

newaxis = None
euler_gamma = _numpy.euler_gamma
True_, False_ = _numpy.True_, _numpy.False_


def __getattr__(name: str) -> object:
    if name in ("exceptions", "testing"):  # NumPy's own, which take a while to import
        return getattr(_numpy, name)
    _arguments.lacking(__name__, lambda: _numpy, name)
