"""Arrays, structs, variables and calls: what is a view, what is a copy, and what is checked."""

import functools

import numpy as np

from .arithmetic import add, maximum, minimum
from .scalars import NUMBERS, Fixed, Scalar, Shaped, Vectors, cast, operand


def _check(array, key):
    """Only a literal, which is a Python int, counts from the end or is clipped."""
    axis = 0
    for item in key if type(key) is tuple else (key,):
        if type(item) in NUMBERS:
            if item < 0:
                raise IndexError(f"the computed index {item} is negative")
        elif type(item) is slice:
            for bound in (item.start, item.stop):
                if isinstance(bound, np.integer) and not 0 <= bound <= array.shape[axis]:
                    raise IndexError(f"the computed bound {bound} is outside its axis")
        elif isinstance(item, np.ndarray) and (item < 0).any():
            raise IndexError("an array holds a negative index")
        axis += item is not None


def load(container, key):
    """`container[key]`. The key of a field or an attribute is its name."""
    if type(key) is not str:
        _check(container, key)
    elif key in ("T", "real", "imag"):
        return getattr(container, key)
    value = container[key]
    if type(value) is np.float32 and type(container) is not list:
        return np.float64(value) if _stored(container, key).metadata else value
    return value.view(Fixed) if type(value) is Vectors and value.ndim == 1 else value


def _stored(container, key):
    return container.dtype[key].base if type(key) is str else container.dtype


def store(value, container, key):
    _check(container, key)
    dtype = _stored(container, key)
    container[key] = value if dtype.names else cast(value, dtype.type)


def update(container, key, op, value):
    """Gives the old value, as an atomic does."""
    old = load(container, key)
    store(op(old, value), container, key)
    return old


def snapshot(value):
    return value.copy() if isinstance(value, np.ndarray | np.void) else value


def bound(value):
    """What a name with no annotation holds after `name = value`."""
    if type(value) is int:
        return np.int64(value)
    return snapshot(operand(value)) if type(value) in (Fixed, np.void, list) else value


def augmented(variable, op, value):
    """What a name with no annotation holds after `name op= value`."""
    if type(variable) is np.ndarray:
        update(variable, ..., op, value)
        return variable
    if type(variable) is float and type(value) is np.float16:  # such a total is at least f32
        value = np.float32(value)
    return op(variable, value)


class Struct:
    """A struct's type, whose values are NumPy records. `fields` has None for a type parameter."""

    def __init__(self, fields, defaults):
        self.fields, self.defaults = fields, defaults
        if None not in fields.values():
            self.dtype = np.dtype([(name, t.dtype) for name, t in fields.items()], align=True)

    @classmethod
    def declare(cls, body):
        fields = body.__annotations__
        return cls(fields, {name: value for name, value in vars(body).items() if name in fields})

    def __getitem__(self, type):
        return Struct({name: t or type for name, t in self.fields.items()}, self.defaults)

    def __call__(self, *values, **named):
        named = self.defaults | dict(zip(self.fields, values, strict=False)) | named
        for name, type in self.fields.items():
            if type is None:
                return self[type_of(named[name])](**named)
        shapes = [value.shape for value in named.values() if isinstance(value, np.ndarray)]
        record = np.zeros(np.broadcast_shapes(*shapes), self.dtype)
        for name, value in named.items():
            record[name] = converted(value, self.fields[name])
        return record[()]


def type_of(value):
    return Scalar(operand(value).dtype.type)


def converted(value, type):
    """A scalar, a struct or a fixed array, as a variable or parameter of this type holds it."""
    return snapshot(value) if isinstance(type, Struct) else type(value)


def array_parameter(array, item):
    if isinstance(item, Shaped):
        return array.view(item.item.dtype).view(Vectors)
    return array.view(item.dtype)


def returned(value, type):
    """`type` is a scalar's or a struct's, or a list that holds the type of an array's elements."""
    if isinstance(type, tuple):
        return tuple(returned(*pair) for pair in zip(value, type, strict=True))
    if isinstance(type, list):
        return cast(np.asarray(value), type[0].dtype.type)
    return converted(value, type)


def elementwise(result):
    """Lets a helper of scalars take arrays. `result` is its type, or None for its arguments'."""

    def decorate(helper):
        @functools.wraps(helper)
        def call(*args, **named):
            if not any(isinstance(arg, np.ndarray) for arg in args):
                return helper(*args, **named)
            arrays = np.broadcast_arrays(*map(operand, args))
            out = np.empty(arrays[0].shape, getattr(result, "number", arrays[0].dtype))
            for at in np.ndindex(out.shape):
                out[at] = helper(*(array[at] for array in arrays), **named)
            return out

        return call

    return decorate


def _atomic(op):
    return lambda container, key, value: update(container, key, op, value)


def _compare_and_swap(container, key, expected, new):
    return update(container, key, lambda old, new: new if old == expected else old, new)


NAMES = {
    **{
        f"_{function.__name__}": function
        for function in (
            *(load, store, update, snapshot, bound, augmented),
            *(type_of, converted, array_parameter, returned, elementwise),
        )
    },
    "_struct": Struct.declare,
    "_slice": slice,
    "_size": lambda array, axis: np.int64(array.shape[axis]),
    "T": None,  # outside a function, it is a struct's type parameter
    "atomic_add": _atomic(add),
    "atomic_min": _atomic(minimum),
    "atomic_max": _atomic(maximum),
    "atomic_exchange": _atomic(lambda old, new: new),
    "atomic_cas": _compare_and_swap,
    "zeros": lambda shape, type: np.zeros(shape, type.dtype),
    "full": lambda shape, value, type: np.full(shape, value, type.dtype),
    "arange": lambda count: np.arange(count, dtype=np.int64),
    "copy": snapshot,
    "roll": lambda x, shift, axis: np.roll(x, int(shift), axis),
    **{name: getattr(np, name) for name in ("flip", "take", "reshape", "permute_dims")},
}
