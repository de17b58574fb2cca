"""Types and casts.

A typed number is a NumPy scalar. A literal or an untyped float is a Python number, which NumPy 2
also rounds to the type of whatever it meets.
"""

from dataclasses import dataclass

import numpy as np

# What arrays and structs hold for `real` in mixed precision. It is read as f64.
WIDENED = np.dtype(np.float32, metadata={"widened": True})


class Fixed(np.ndarray):
    """A fixed array, which is copied when it is assigned."""


class Vectors(np.ndarray):
    """An array whose rows are fixed arrays, such as `vec3[n]`."""


def operand(x):
    """What arithmetic sees of a value."""
    if isinstance(x, np.ndarray):
        return x.astype(np.float64) if x.dtype.metadata else x
    if type(x) is list:
        return np.array(x, np.result_type(*x)).view(Fixed)
    return np.bool_(x) if type(x) is bool else x


def cast(x, to):
    """NumPy's conversion to the scalar class `to`, except that floats saturate integers."""
    if type(x) is to:
        return x
    if type(x) is list:
        return np.array([cast(item, to) for item in x]).view(Fixed)
    if isinstance(x, np.ndarray):
        saturates = x.dtype.kind == "f" and issubclass(to, np.integer)
        return _saturated(x.astype(np.float64), to) if saturates else x.astype(to)
    if isinstance(x, float | np.floating) and issubclass(to, np.integer):
        x, (least, most) = float(x), _LIMITS[to]
        return to(most if x >= most else least if x <= least else int(x) if x == x else 0)
    return to(x)


def _saturated(x, to):
    least, most = _LIMITS[to]
    high, low = x >= float(most), x <= float(least)
    x[high | low | np.isnan(x)] = 0
    result = x.astype(to)
    result[high], result[low] = most, least
    return result


class Scalar:
    """A scalar type. `number` is the class of its values, and `dtype` is what arrays hold."""

    def __init__(self, number, dtype=None):
        self.number, self.dtype = number, np.dtype(number) if dtype is None else dtype

    def __call__(self, x, imag=None):
        if imag is not None:
            return self.number(complex(x, imag))
        return x if type(x) is self.number else cast(x, self.number)

    def __getitem__(self, shape):
        return Shaped(self, shape if isinstance(shape, tuple) else (shape,))


@dataclass
class Shaped:
    """An array type. Calling it makes a fixed array."""

    item: object
    shape: tuple

    @property
    def dtype(self):
        return np.dtype((self.item.dtype, self.shape))

    def __call__(self, x):
        return np.broadcast_to(self.item(x), self.shape).copy().view(Fixed)


_INTEGERS = {f"{kind}{8 * n}": np.dtype(f"{kind}{n}").type for kind in "iu" for n in (1, 2, 4, 8)}
_LIMITS = {number: (np.iinfo(number).min, np.iinfo(number).max) for number in _INTEGERS.values()}
_FLOATS = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
_OTHERS = {"c64": np.complex64, "c128": np.complex128, "bool": np.bool_, "int": np.int64}
NUMBERS = {*_INTEGERS.values(), *_FLOATS.values(), *_OTHERS.values()}


def types(precision):
    real = {
        "single": Scalar(np.float32),
        "double": Scalar(np.float64),
        "mixed": Scalar(np.float64, WIDENED),
    }
    named = {name: Scalar(number) for name, number in (_INTEGERS | _FLOATS | _OTHERS).items()}
    return named | {"real": real[precision]}
