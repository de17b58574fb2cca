"""Parallel loops, reductions and scans.

Iterations run one after another. Floats combine in the order that docs/numerics.md gives. Where it
gives none, the terms must have one sum in every order, or the result is `Unspecified`.
"""

import functools
import itertools
import math

import numpy as np

from .arithmetic import Unspecified, add, divide, fma, maximum, minimum, multiply
from .scalars import Fixed, cast, operand
from .storage import snapshot

LANES, BLOCK = 128, 1024
SHORT = 64  # terms, up to which one thread adds from left to right


def _tree(op, terms):
    """Combines neighbours along the first axis, then those pairs, and so on."""
    while len(terms) > 1:
        even = len(terms) // 2 * 2
        terms = np.concatenate([op(terms[:even:2], terms[1:even:2]), terms[even:]])
    return terms[0]


def _in_order(op, terms):
    """Combines one or more terms along the first axis, as a commutative reduction does."""
    runs = []
    for start in range(0, len(terms), BLOCK):
        block = terms[start : start + BLOCK]
        lanes = block[:LANES].copy()
        for first in range(LANES, len(block), LANES):
            step = block[first : first + LANES]
            lanes[: len(step)] = op(lanes[: len(step)], step)
        runs.append(lanes)
    return _tree(op, np.concatenate(runs))


def _require_exact_sums(terms, what):
    """Whole numbers add exactly while their magnitudes' sum fits in the significand."""
    for part in (terms.real, terms.imag) if len(terms) > 2 else ():
        finite = np.where(np.isfinite(part), part, 0).astype(np.float64)
        room = 2.0 ** (np.finfo(part.dtype).nmant + 1)
        if (finite % 1).any() or (abs(finite).sum(axis=0) > room).any():
            raise Unspecified(f"the order of {what}")


def _is_half(x):
    return type(x) is not float and x.dtype == np.float16


def _widened(x):
    """Reductions of f16 work in f32."""
    return cast(x, np.float32) if _is_half(x) else x


def _summed_as(x):
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind)
    return x.astype(wide) if wide else _widened(x)


def _along(reduce):
    """Makes a function of an array and `axis=` from one that reduces the first axis."""

    def call(x, axis=None, keepdims=False):
        x = operand(x)
        result = reduce(x.reshape(-1) if axis is None else np.moveaxis(x, axis, 0))
        return np.expand_dims(result, axis) if keepdims else result

    return call


def _extreme(op):
    @_along
    def reduce(x):
        if not len(x):
            raise ValueError("an empty array has no least or greatest element")
        return _tree(op, x)

    def call(*operands, **options):
        return functools.reduce(op, operands) if operands[1:] else reduce(*operands, **options)

    return call


def _reduction(identity):
    def mark(op):
        op.identity = identity
        return op

    return mark


_max = _extreme(maximum)


def _scan(op, x, axis=0, exclusive=False):
    x = np.moveaxis(operand(x), axis, 0)
    if op is _max:
        totals, reach = x.copy(), 1
        while reach < len(x):
            totals[reach:] = maximum(totals[:-reach], totals[reach:])
            reach *= 2
        return np.moveaxis(totals, 0, axis)
    terms = np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if exclusive else x
    if x.dtype.kind == "f":
        _require_exact_sums(_summed_as(terms), "a scan")
    return np.moveaxis(np.cumsum(_summed_as(terms), axis=0).astype(x.dtype), 0, axis)


def _cumulative_sum(x, axis):
    return _scan(add, x if x.dtype.kind == "f" else _summed_as(x), axis)


def _matrix_product(a, b):
    """`a @ b` outside parallel loops, by the manual's table of orders."""
    if a.dtype.kind in "iu" or 0 in (*a.shape, *b.shape):
        return a @ b
    *stack, n, m, k = np.broadcast_shapes(
        a[..., :, None, :].shape, (*b.shape[:-2], 1, b.shape[-1], 1)
    )
    left, right = np.moveaxis(a, -1, 0)[..., :, None], np.moveaxis(b, -2, 0)[..., None, :]
    matrices = math.prod(stack)
    rows, matrices = (n * matrices, 1) if b.ndim == 2 else (n, matrices)
    tiles = matrices * -(-rows // 64) * -(-m // 64)
    is_thin = k > 32 and (min(rows, m) == 1 or rows * m <= 32)
    is_cut = k > 16384 or (k >= 1024 and matrices * rows * m * k >= 2**17 and tiles <= 128)
    if not (is_thin or is_cut or a.dtype.kind == "c"):
        total = np.zeros((*stack, n, m), a.dtype)
        for u, v in zip(left, right, strict=True):
            total = fma(u, v, total)
        return 0 + total
    products = np.array([multiply(u, v) for u, v in zip(left, right, strict=True)])
    if not (is_thin or (is_cut and min(rows, m) < 32)):
        what = "a product that is complex, or is cut into stretches"
        if any((np.round(x) != x)[np.isfinite(x)].any() for x in (a, b)):
            raise Unspecified(f"the order of {what}")
        _require_exact_sums(products, what)
    return 0 + _in_order(add, products)


class Fold:
    """A variable that a parallel loop reduces into, which is left to Python unless it is a float.

    Each iteration starts from the identity, and what it ends with is one term of the reduction. But
    a loop that one thread runs alone updates the variable from left to right.
    """

    def __init__(self, loops, op, start):
        self._op, self._start, self._terms = op, start, []
        self._is_float = np.asarray(start).dtype.kind in "fcV" and type(start) is not np.ndarray
        self._is_serial = len(loops.open) >= 2
        if self._is_float and not self._is_serial:
            self._identity = _identity(op, _widened(start))

    def begin(self, value):
        """Takes the variable at the top of an iteration, and gives its new value."""
        if not self._is_float:
            return value
        self._terms.append(value)
        return _widened(value) if self._is_serial else snapshot(self._identity)

    def end(self, value):
        """Takes the variable after the loop, and gives its new value."""
        if not self._terms:
            return value
        terms = [*self._terms[1:], value]
        if not self._is_serial:
            value = self._op(_widened(self._start), self._combined(terms))
        elif self._op is add and len(terms) > SHORT:
            raise Unspecified("the order of a long sum in an iteration")
        return cast(value, np.float16) if _is_half(self._start) else value

    def _combined(self, terms):
        typed = [term.dtype for term in terms if type(term) is not float]
        combine = _in_order if self._op in (add, multiply) else _tree
        total = combine(self._op, np.array(terms, typed[0] if typed else np.float64))
        if type(self._start) is Fixed:
            return total.view(Fixed)
        return total if typed else float(total)


def _identity(op, like):
    if op not in (add, multiply):
        return op.identity
    number = 1.0 if op is multiply else -0.0
    if type(like) is float:
        return number
    return np.full_like(like, complex(number, -0.0) if like.dtype.kind == "c" else number)[()]


class Loops:
    """Knows which parallel loops are running, since the order of a reduction depends on that."""

    def __init__(self, region):
        self.open, self._region = [], region  # for each loop, whether it holds another

    def parallel(self, *axes, holds_loops, threads=None):
        axes = [_range(axis) if isinstance(axis, int | np.integer) else axis for axis in axes]
        if self._region and not self.open:
            axes = [_within(axis, part) for axis, part in zip(axes, self._region, strict=True)]
        self.open.append(holds_loops)
        yield from itertools.product(*axes) if axes[1:] else axes[0]
        self.open.pop()

    def _is_serial(self):
        """Whether one thread runs a whole-array reduction here."""
        return self.open not in ([], [True])

    def _total(self, x):
        """The sum along the first axis, in the type that it is added in."""
        terms = np.asarray(_summed_as(x))
        if terms.dtype.kind in "iu" or not len(x):
            return terms.sum(axis=0)
        if type(x) is Fixed or (self._is_serial() and len(x) <= SHORT):
            return 0 + functools.reduce(add, terms)
        if self._is_serial():
            _require_exact_sums(terms, "a sum in an iteration")
        return 0 + _in_order(add, terms)

    def _sum(self, x):
        total = self._total(x)
        return cast(total, np.float16) if x.dtype == np.float16 else total

    def _mean(self, x):
        return cast(divide(self._total(x), len(x)), x.dtype.type)

    def _var(self, x):
        terms = _summed_as(x)
        deviations = terms - self._mean(terms)
        return cast(self._mean(deviations * deviations), x.dtype.type)

    def _reduce(self, op, x, **options):
        def reduce(x):
            if not len(x):
                return np.full(x.shape[1:], op.identity, x.dtype)[()]
            return functools.reduce(op, x) if self._is_serial() else _tree(op, x)

        return _along(reduce)(x, **options)

    def _matmul(self, matrix, vector):
        matrix, vector = operand(matrix), operand(vector)
        if vector.ndim > 1:
            return cast(_matrix_product(_widened(matrix), _widened(vector)), matrix.dtype.type)
        products = multiply(_widened(matrix), _widened(vector))
        return cast(self._total(products.T), matrix.dtype.type)

    def names(self):
        return {
            "parallel": self.parallel,
            "range": _range,
            "_Fold": functools.partial(Fold, self),
            "reduction": _reduction,
            "reduce": self._reduce,
            "scan": _scan,
            "cumulative_sum": _cumulative_sum,
            "sum": _along(self._sum),
            "mean": _along(self._mean),
            "var": _along(self._var),
            "prod": _along(lambda x: _summed_as(x).prod(axis=0)),
            "min": _extreme(minimum),
            "max": _max,
            "_MatMult": self._matmul,
            "vecdot": lambda a, b: self._matmul(np.conj(operand(a)), b),
            **{
                name: _along(functools.partial(getattr(np, name), axis=0))
                for name in ("any", "all", "count_nonzero", "argmin", "argmax")
            },
        }


def _range(*bounds):
    return [np.int64(index) for index in range(*bounds)]


def _within(indices, part):
    """The indices that lie in one axis of a region."""
    if not isinstance(part, slice):
        part = slice(part, part + 1)
    chosen = range(part.start or 0, 2**63 if part.stop is None else part.stop, part.step or 1)
    return [index for index in indices if int(index) in chosen]
