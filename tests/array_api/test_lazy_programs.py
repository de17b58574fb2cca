"""Random programs of operations, views, writes, recordings and waits give what NumPy gives.

A variable is a pair: gk's array, and NumPy's. An expression is a function of the side, 0 or 1.
Integers wrap alike everywhere, so every comparison is exact.
"""

import contextlib
import copy
import operator
import os
import pickle
import random

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.runtime.lazy import cuts, pending, plans
from harness import assert_same

ROUNDS = int(os.environ.get("GK_FUZZ_ROUNDS", "0"))
SPACES = xp, np
MODULE = gk.compile("""
kernel bump[T](x: mut T[...]):
    x += 1

kernel triple[T](x: T[n, m]) -> T[n, m]:
    return 3 * x

def mix[T](a: T, b: T) -> T:
    return a * 5 ^ b
""")
OPERATIONS = [
    lambda ns, a, b: a + b,
    lambda ns, a, b: a * b - a,
    lambda ns, a, b: (3 - a) ^ b,
    lambda ns, a, b: ns.maximum(a, b >> 1),
    lambda ns, a, b: ns.where(a < b, a, 7),
    lambda ns, a, b: MODULE.mix(a, b) if ns is xp else a * 5 ^ b,
]


def owned(side, value):
    """NumPy gives scalars, and keeps its operands' order of axes."""
    return np.array(value, order="C") if side else value


class Program:
    def __init__(self, device, seed, dtypes, lengths):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.choose, self.device, self.dtypes = self.random.choice, device, dtypes
        self.shapes = [self.new_shape(lengths) for _ in range(2)]
        self.pairs = [self.upload(self.choose(self.shapes)) for _ in range(4)]
        self.streams = [contextlib.nullcontext()] * 4 + [gk.Stream(device)] * (seed % 2)
        self.recordings, self.results = [], []
        self.shares = not device.is_gpu and seed % 3 == 0

    def new_shape(self, lengths):
        return tuple(self.choose(lengths) for _ in range(self.choose([1, 2, 2, 3])))

    def chance(self, p):
        return self.random.random() < p

    def upload(self, shape):
        host = self.data.integers(-99, 99, shape).astype(self.choose(self.dtypes))
        return xp.asarray(host, device=self.device), host

    def pick(self):
        return self.choose(self.pairs)

    def keep(self, make):
        self.hold((make(0), owned(1, make(1))))

    def hold(self, pair):
        self.pairs.append(tuple(pair))
        if len(self.pairs) > 8:
            del self.pairs[self.random.randrange(8)]

    def window(self, n, length):
        step = self.choose([1] * 6 + [-1, 2 if 2 * n - 1 <= length else 1])
        span = (n - 1) * abs(step) + 1
        start = self.random.randrange(length - span + 1)
        return (
            slice(start, start + span, step)
            if step > 0
            else np.s_[start + span - 1 : start - 1 if start else None : -1]
        )

    def shaped(self, shape):
        """A variable, or a view of one, that has this shape."""
        for _ in range(12):
            pair = self.pick()
            if self.chance(0.1):
                pair = [x.T for x in pair]
            lengths = pair[1].shape
            if lengths == shape and self.chance(0.9):
                return pair
            if len(lengths) == len(shape) and all(map(operator.le, shape, lengths)):
                key = (*map(self.window, shape, lengths), ...)
                return [x[key] for x in pair]
        pair = self.upload(tuple(n + self.choose([0, 2]) for n in shape))
        self.hold(pair)
        return [x[(*map(slice, shape), ...)] for x in pair]

    def target(self):
        """A view to write, which is often a little smaller than its variable."""
        shape = self.pick()[1].shape
        return self.shaped(tuple(max(n - 2, 1) for n in shape) if self.chance(0.5) else shape)

    def leaf(self, shape, dtype):
        if self.chance(0.08):
            value, where = self.random.randrange(3), [{"device": self.device}, {}]
            return lambda side: SPACES[side].full(shape, value, dtype=dtype, **where[side])
        if shape and self.chance(
            0.1
        ):  # an expression of scalars, beside an array that has the shape
            scalar, other = self.leaf((), dtype), self.leaf(shape, dtype)
            return lambda side: owned(side, other(side) + ~scalar(side))
        if self.chance(0.15):
            pair = self.shaped(tuple(self.choose([1, n]) for n in shape)[self.chance(0.5) :])
        else:
            pair = self.shaped(shape)
        return lambda side: SPACES[side].astype(
            SPACES[side].broadcast_to(pair[side], shape), dtype, copy=False
        )

    def expression(self, shape, dtype=None, depth=2):
        dtype = dtype or self.choose(self.dtypes)
        a, b = (
            self.expression(shape, dtype, depth - 1)
            if depth > 1 and self.chance(0.6)
            else self.leaf(shape, dtype)
            for _ in range(2)
        )
        operation = self.choose(OPERATIONS)
        return lambda side: owned(side, operation(SPACES[side], a(side), b(side)))

    def reduction(self, value, rank):
        name = self.choose(["sum", "max", "argmin"])
        axes = [None, None, *range(rank), *[(0, -1)] * (rank > 2 and name != "argmin")]
        options = {"axis": self.choose(axes), "keepdims": self.chance(0.5)}

        def reduce(side):
            x = value(side)
            total = getattr(SPACES[side], name)(x, **options)
            return SPACES[side].astype(total, x.dtype, copy=False)

        return lambda side: owned(side, reduce(side))

    def write(self):
        """An assignment as a function of the side, which gives a total that shares its work."""
        to = self.target()
        shape, dtype = to[1].shape, to[1].dtype
        value, other = self.expression(shape, dtype), self.leaf(shape, dtype)
        kind = self.random.randrange(6)

        def run(side):
            x, ns, d = to[side], SPACES[side], value(side)
            if kind == 0:
                x = x if shape else x[...]  # `+=` would rebind a 0-d result, as it does in NumPy
                x += d
            elif kind == 1:
                x[...] = d
            elif kind == 2:
                x[...] = owned(side, other(side))
            elif kind == 3:
                x[d > 0] = 5
            else:
                x[...] = other(side) + d
            return owned(side, ns.max(d * 2))

        return run

    # Steps

    def compute(self):
        self.keep(self.expression(self.choose([*self.shapes, self.pick()[1].shape])))

    def fill(self):
        leaf = self.leaf(self.choose(self.shapes), self.choose(self.dtypes))
        self.keep(lambda side: SPACES[side].asarray(leaf(side), copy=True))

    def reduce(self):
        pair = self.pick()
        shape = pair[1].shape
        value = self.expression(shape) if self.chance(0.5) else pair.__getitem__
        total = self.reduction(value, len(shape))
        if self.chance(0.5):
            self.keep(total)
        else:
            self.results.append((total(0), total(1)))

    def assign(self):
        run = self.write()
        self.results += [(run(0), run(1))][: self.chance(0.5)]

    def view(self):
        pair = self.pick()
        shape = pair[1].shape
        make = self.choose(
            [
                lambda ns, x: x.T,
                lambda ns, x: x[...],
                lambda ns, x: ns.flip(x) if shape else x,
                lambda ns, x: x[-1, ...] if shape else x[None],
                lambda ns, x: ns.reshape(x, (-1,)),
                lambda ns, x: ns.reshape(x, shape[::-1]),
            ]
        )
        self.hold(map(make, SPACES, pair))

    def join(self):
        shape, dtype = self.choose(self.shapes)[:2], self.choose(self.dtypes)
        makers = [self.leaf, self.expression]
        parts = [self.choose(makers)(shape, dtype) for _ in range(self.choose([1, 2, 3]))]
        name, axis = self.choose(["stack", "concat"]), self.choose([0, -1])
        self.keep(lambda side: getattr(SPACES[side], name)([x(side) for x in parts], axis=axis))

    def index(self):
        pair = self.pick()
        shape = pair[1].shape
        if not shape:
            return
        count = self.random.randint(1, min(shape))
        keys = [self.data.permutation(n)[:count] - n * self.chance(0.3) for n in shape]
        key = self.choose(
            [(keys[0],), (..., keys[-1]), tuple(keys), (self.data.random(shape) < 0.5,)]
        )
        mine = tuple(
            k if k is ... or self.chance(0.3) else xp.asarray(k, device=self.device) for k in key
        )
        picked = pair[1][key]
        if self.chance(0.4) or not picked.size:
            self.results.append((pair[0][mine], picked))
        else:
            value = self.choose([self.leaf, self.expression])(picked.shape, picked.dtype)
            pair[0][mine], pair[1][key] = value(0), value(1).copy()

    def set_number(self):
        for x in self.target():
            x[...] = 4

    def call_kernel(self):
        mine, theirs = self.target()
        if theirs.ndim == 2 and self.chance(0.5):
            self.hold((MODULE.triple(mine), owned(1, 3 * theirs)))
        elif theirs.ndim:
            MODULE.bump(mine)
            theirs += 1

    def copy(self):
        mine, theirs = self.target()
        source = self.expression(theirs.shape, theirs.dtype)
        gk.copy(mine, source(self.chance(0.5)))
        theirs[...] = source(1)

    def duplicate(self):
        pair = self.pick()
        make = self.choose([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        self.keep(lambda side: make(pair[side]))

    def share(self):
        """Memory that NumPy changes behind gk's back."""
        if self.shares:
            mine, theirs = self.pick()
            host = np.from_dlpack(mine)
            again = self.choose([xp.from_dlpack, xp.asarray])(host, device=self.device, copy=False)
            self.hold((again, theirs))
            self.recordings.append((lambda: host.__iadd__(1), lambda: theirs.__iadd__(1)))
            self.replay()

    def record(self):
        runs = [self.write() for _ in range(self.choose([1, 2]))]
        runs.append(self.expression(self.choose(self.shapes)))
        with gk.record(self.device) as recording:
            mine = [run(0) for run in runs][-2:]
        theirs = [np.empty(x.shape, x.dtype) for x in mine]

        def replay():
            for to, value in zip(theirs, [run(1) for run in runs][-2:], strict=True):
                to[...] = value

        recording.replay()
        replay()
        self.recordings.append((recording.replay, replay))
        for pair in zip(mine, theirs, strict=True):
            self.hold(pair)

    def replay(self):
        for run in self.choose(self.recordings or [()]):
            run()

    def evaluate(self):
        gk.eval(*(pair[0] for pair in (self.pick(), self.pick(), *self.results[-1:])))

    def read(self):
        assert_same(*(self.results.pop() if self.results and self.chance(0.6) else self.pick()))

    def run(self, length):
        steps = [self.compute, self.assign] * 5 + [self.reduce, self.read, self.view] * 2
        steps += [self.fill, self.join, self.index, self.set_number, self.call_kernel, self.copy]
        steps += [self.duplicate, self.share, self.record, self.replay, self.evaluate]
        for _ in range(length):
            with self.choose(self.streams):
                self.choose(steps)()
        for pair in (*self.results, *self.pairs):
            assert_same(*pair)


def run(device, seed, monkeypatch, length, lengths):
    if seed % 4 < 2:  # every loop counts as large, so that neighbouring views share an argument
        device = device._with_target(tuned_from=0)
    if seed % 5 == 0:
        monkeypatch.setattr(cuts, "MOST_NODES", 4)
        for name, value in {"MOST_PENDING": 2, "FREELY_HELD": 0}.items():
            monkeypatch.setattr(pending, name, value)
    if (
        seed % 3 == 1
    ):  # loops take their arrays as they are, after one that gained nothing by windows
        monkeypatch.setattr(plans, "_MOST_MISSES", 1)
    dtypes = [[np.int32], [np.int8, np.int32], [np.uint8, np.int16, np.int64]][seed % 7 % 3]
    Program(device, seed, list(map(np.dtype, dtypes)), lengths).run(length)


@pytest.mark.parametrize("seed", range(ROUNDS or 10))
def test_on_the_interpreter(seed, monkeypatch):
    run(gk.device("reference"), seed, monkeypatch, 50, [1, 3, 4, 5])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1001, 1001 + max(ROUNDS // 10, 1)))
def test_compiled(device, seed, monkeypatch):
    for _ in range(3):  # a kernel's first call sets up one shortcut, and its second another
        run(device, seed, monkeypatch, 40 if ROUNDS else 16, [1, 5, 8, 18, 36])
