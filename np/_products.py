"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import itertools
import math
import string
from collections import Counter
from typing import Any

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ._arguments import arrays, cast, deliver, flat, one_of, require_cast, value

# fmt: off
__all__ = [
    "convolve", "correlate", "cross", "dot", "einsum", "inner", "kron", "matmul", "matvec", "outer",
    "tensordot", "vdot", "vecdot", "vecmat",
]
# fmt: on


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Array:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column as needed."""
    a, b = arrays(x1, x2)
    for x in (a, b) if dtype is not None else ():
        require_cast(x.dtype, dtype, "same_kind", "matmul")
    return deliver(xp.matmul(cast(a, dtype), cast(b, dtype)), out)


def dot(a: Any, b: Any, out: Any = None) -> Array:
    """Products summed over the last axis of `a` and the second last, or only, axis of `b`."""
    if type(a) is not Array or type(b) is not Array:
        a, b = arrays(a, b)
    if not (a.shape and b.shape):
        result = xp.multiply(a, b)
    elif b.ndim <= 2:
        result = xp.matmul(a, b)
    else:
        result = xp.tensordot(a, b, axes=((-1,), (-2,)))
    return result if out is None else deliver(result, out, "no")


def vdot(a: Any, b: Any, /) -> Array:
    """The sum of `conj(a) * b` over all the elements."""
    return xp.vecdot(*map(flat, arrays(a, b)))


def vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis."""
    return deliver(xp.vecdot(*arrays(x1, x2), axis=axis), out)


def matvec(x1: Any, x2: Any, /, out: Any = None) -> Array:
    """Each matrix times each vector."""
    a, b = arrays(x1, x2)
    if a.ndim < 2 or not b.ndim:
        raise ValueError(f"arrays of shapes {a.shape} and {b.shape} are not matrices and vectors")
    return deliver(xp.matmul(a, b[..., None])[..., 0], out)


def vecmat(x1: Any, x2: Any, /, out: Any = None) -> Array:
    """The conjugate of each vector times each matrix."""
    a, b = arrays(x1, x2)
    return matvec(b.mT, a.conj(), out)


def inner(a: Any, b: Any, /) -> Array:
    """Products summed over the last axis of each."""
    x, y = arrays(a, b)
    return xp.tensordot(x, y, axes=((-1,), (-1,))) if x.ndim and y.ndim else x * y


def outer(a: Any, b: Any, out: Any = None) -> Array:
    """Each element of `a` times each of `b`, as a matrix."""
    x, y = map(flat, arrays(a, b))
    return deliver(x[:, None] * y, out)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    """Products summed over pairs of axes; or over the last `axes` of `a` and the first of `b`."""
    return xp.tensordot(*arrays(a, b), axes=axes)


def kron(a: Any, b: Any) -> Array:
    """The Kronecker product: a block `a[i, j] * b` for each element of `a`."""
    x, y = arrays(a, b)
    rank = max(x.ndim, y.ndim)
    pairs = list(zip(*((1,) * (rank - z.ndim) + z.shape for z in (x, y)), strict=True))
    left = xp.reshape(x, tuple(k for n, _ in pairs for k in (n, 1)))
    right = xp.reshape(y, tuple(k for _, m in pairs for k in (1, m)))
    return xp.reshape(left * right, tuple(n * m for n, m in pairs))


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross products of vectors of length 3."""
    x, y = arrays(a, b)
    if axis is not None:
        axisa = axisb = axisc = axis
    product = xp.linalg.cross(xp.moveaxis(x, axisa, -1), xp.moveaxis(y, axisb, -1))
    return xp.moveaxis(product, -1, axisc)


def _vectors(a: Any, v: Any, what: str) -> tuple[Array, Array]:
    x, y = (z if z.ndim else flat(z) for z in arrays(a, v))
    if x.ndim > 1 or y.ndim > 1 or not (x.size and y.size):
        raise ValueError(f"{what} needs two vectors with elements, not {x.shape} and {y.shape}")
    dtype = xp.result_type(x, y)
    return cast(x, dtype), cast(y, dtype)


def _slide(long: Array, short: Array, mode: str) -> Array:
    one_of(mode, ("full", "same", "valid"), "mode")
    if long.dtype.kind == "b":
        return cast(_slide(cast(long, xp.int64), cast(short, xp.int64), mode), xp.bool)
    spare = short.size - 1
    before = {"full": spare, "same": short.size // 2, "valid": 0}[mode]
    return extras.sliding_dots(
        long, short, before, long.size + {"full": spare, "same": 0, "valid": -spare}[mode]
    )


def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    """The discrete convolution of two vectors."""
    x, y = _vectors(a, v, "convolve")
    return _slide(x, y[::-1], mode) if x.size >= y.size else _slide(y, x[::-1], mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    """The sums of `a[n + k] * conj(v[n])`, for each shift `k`."""
    x, y = _vectors(a, v, "correlate")
    return _slide(x, y.conj(), mode) if x.size >= y.size else _slide(y.conj(), x, mode)[::-1]


# A label is a letter, or for an axis that "..." stands for, its position from the end: -1, -2, ...
Labels = list[str | int]
Term = tuple[Labels, Array]


def _labels(text: str, spare: int) -> Labels:
    """The label of each axis. `spare` is the number of axes that "..." stands for."""
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise ValueError(
            f"the subscripts {text!r} of einsum must be letters, and at most one '...'"
        )
    return [*before, *(range(-spare, 0) if dots else ()), *after]


def _as_text(operands: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Turns `einsum(a, [0, 1], b, [1, 2], [0, 2])` into the form with a string."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def text(numbers: Any) -> str:
        return "".join("..." if k is ... else letters[k] for k in numbers)

    given, result = operands[: len(operands) // 2 * 2], operands[len(operands) // 2 * 2 :]
    return "->".join([",".join(map(text, given[1::2])), *map(text, result)]), given[::2]


def _parse(text: str, given: list[Array]) -> tuple[list[Term], Labels]:
    inputs, arrow, output = text.replace(" ", "").partition("->")
    if len(parts := inputs.split(",")) != len(given):
        raise ValueError(f"einsum has subscripts for {len(parts)} operands, but {len(given)}")
    terms = []
    for part, x in zip(parts, given, strict=True):
        labels = _labels(part, x.ndim - len(part) + len("..."))
        if len(labels) != x.ndim:
            raise ValueError(f"the subscripts {part!r} do not fit an operand of shape {x.shape}")
        terms.append((labels, x))
    counts = Counter(label for labels, _ in terms for label in labels)
    spare = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(k for k in counts if isinstance(k, str) and counts[k] == 1))
    elif spare and "..." not in output:
        raise ValueError("the result of einsum needs a '...', since an operand has one")
    result = _labels(output, spare)
    if len(set(result)) != len(result) or not set(result) <= set(counts):
        raise ValueError(f"each of the result's subscripts {output!r} must be an operand's, once")
    return terms, result


def _diagonals(labels: Labels, x: Array) -> Term:
    """A view with one axis for each label."""
    steps: dict[str | int, tuple[int, int]] = {}
    for label, n, stride in zip(labels, x.shape, x.strides, strict=True):
        length, total = steps.get(label, (n, 0))
        if length != n:
            raise ValueError(f"einsum's subscript {label!r} has the lengths {length} and {n}")
        steps[label] = n, total + stride
    shape, strides = (tuple(pair[k] for pair in steps.values()) for k in (0, 1))
    return list(steps), x.restrided(shape, strides) if x.ndim else x


def _arranged(term: Term, order: Labels) -> Array:
    """A view with its axes in this order, and an axis of length 1 for a label that it lacks."""
    labels, x = term
    x = xp.permute_dims(x, tuple(labels.index(k) for k in order if k in labels))
    return x[*(slice(None) if k in labels else None for k in order), ...]


def _summed(term: Term, kept: set[str | int]) -> Term:
    labels, x = term
    axes = tuple(k for k, label in enumerate(labels) if label not in kept)
    if axes:
        x = xp.any(x, axis=axes) if x.dtype.kind == "b" else xp.sum(x, axis=axes, dtype=x.dtype)
    return [label for label in labels if label in kept], x


def _contracted(a: Term, b: Term, kept: set[str | int], sizes: dict[str | int, int]) -> Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    a, b = _summed(a, kept | set(b[0])), _summed(b, kept | set(a[0]))
    batch, inside = ([k for k in a[0] if k in b[0] and (k in kept) == x] for x in (True, False))
    rows, columns = [k for k in a[0] if k not in b[0]], [k for k in b[0] if k not in a[0]]
    labels = batch + rows + columns
    if not inside or not (rows or columns):  # these fuse, where a matrix product would not
        order = labels + inside
        return _summed((order, _arranged(a, order) * _arranged(b, order)), kept)

    def stack(term: Term, *groups: Labels) -> Array:
        shape = tuple(math.prod(sizes[k] for k in group) for group in groups)
        return xp.reshape(_arranged(term, [k for group in groups for k in group]), shape)

    product = xp.matmul(stack(a, batch, rows, inside), stack(b, batch, inside, columns))
    return labels, xp.reshape(product, tuple(sizes[k] for k in labels))


def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, casting: str = "safe", optimize: Any = False
) -> Array:
    """Sums of products in Einstein's notation, such as `einsum("ij,jk->ik", a, b)`.

    It multiplies two operands at a time, the pair with the smallest result first. So it always
    optimises, and `optimize` has nothing left to choose.
    """
    one_of(optimize, (False, True, "greedy", "optimal"), "optimize")
    text, rest = (operands[0], operands[1:]) if isinstance(operands[0], str) else _as_text(operands)
    given = arrays(*rest)
    if dtype is None:
        dtype = xp.result_type(*given, *([] if out is None else [out]))
    for x in given:
        require_cast(x.dtype, dtype, casting, "einsum")
    terms, result = _parse(text, [cast(x, dtype) for x in given])
    terms = [_diagonals(*term) for term in terms]
    sizes: dict[str | int, int] = {}
    for label, n in (pair for labels, x in terms for pair in zip(labels, x.shape, strict=True)):
        if sizes.setdefault(label, n) == 1:
            sizes[label] = n
        elif n not in (1, sizes[label]):
            raise ValueError(f"einsum's subscript {label!r} has the lengths {sizes[label]} and {n}")
    terms = [(labels, xp.broadcast_to(x, tuple(sizes[k] for k in labels))) for labels, x in terms]

    def needed(pair: tuple[int, int]) -> set[str | int]:
        """The labels that are still needed once this pair has been multiplied."""
        return set(result).union(*(terms[k][0] for k in range(len(terms)) if k not in pair))

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes[k] for k in needed(pair) & {*terms[pair[0]][0], *terms[pair[1]][0]})

    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[i] = _contracted(terms[i], terms[j], needed((i, j)), sizes)
        del terms[j]
    return deliver(value(_arranged(_summed(terms[0], set(result)), result)), out, casting)
