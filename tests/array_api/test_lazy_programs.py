"""Random programs of operations, views, writes and waits give what NumPy gives.

Integers wrap alike everywhere, so every comparison is exact.
"""

import contextlib
import os
import random

import gk
import gk.array_api as xp
import numpy as np
import pytest
from harness import assert_same

ROUNDS = int(os.environ.get("GK_FUZZ_ROUNDS", "0"))
SIDE = 8
MODULE = gk.compile("""
kernel bump(x: mut i32[...]):
    x += 1

kernel triple(x: i32[n, m]) -> i32[n, m]:
    return 3 * x

def mix(a: i32, b: i32) -> i32:
    return a * 5 ^ b
""")


class Program:
    """Each variable is a pair: gk's array, and NumPy's."""

    def __init__(self, device, seed):
        self.random, self.device = random.Random(seed), device
        data = np.random.default_rng(seed).integers(-9, 9, (4, SIDE, SIDE), np.int32)
        self.pairs = [(xp.asarray(x, device=device), x.copy()) for x in data]
        self.streams = [contextlib.nullcontext()] * 4 + [gk.Stream(device)] * (seed % 2)

    def pick(self):
        return self.random.choice(self.pairs)

    def window(self):
        i, j = (self.random.randrange(3) for _ in range(2))
        key = np.s_[i : SIDE - 2 + i, j : SIDE - 2 + j]
        return tuple(x[key] for x in self.pick())

    def keep(self, pair):
        self.pairs[self.random.randrange(len(self.pairs))] = tuple(pair)
        if len(self.pairs) < 7:
            self.pairs.append(self.pick())

    def expression(self, leaf, depth=2):
        if not depth or self.random.random() < 0.2:
            return leaf()
        (a, c), (b, d) = self.expression(leaf, depth - 1), self.expression(leaf, depth - 1)
        return self.random.choice(
            [
                lambda: (a + b, c + d),
                lambda: (a * b - a, c * d - c),
                lambda: (3 - a, 3 - c),
                lambda: (xp.where(a < b, a, 7), np.where(c < d, c, 7)),
                lambda: (MODULE.mix(a, b), c * 5 ^ d),
            ]
        )()

    def compute(self):
        self.keep(self.expression(self.pick))

    def fill(self):
        value = self.random.randrange(2)
        host = np.full((SIDE, SIDE), value, np.int32)
        self.keep((xp.full(host.shape, value, dtype=xp.int32, device=self.device), host))

    def view(self):
        make = self.random.choice([lambda x: x.T, lambda x: x[...], lambda x: x[::-1]])
        self.keep(map(make, self.pick()))

    def copy(self):
        mine, theirs = self.pick()
        self.keep((xp.asarray(mine, copy=True), theirs.copy()))

    def reduce(self):
        axis = self.random.choice([None, 0, 1])
        (a, c), (b, d) = self.expression(self.pick, 1), self.pick()
        self.keep((b - xp.max(a, axis=axis, keepdims=True), d - c.max(axis, keepdims=True)))

    def spread(self):
        key = self.random.choice([np.s_[1], np.s_[:, 2:3], np.s_[3, 3]])
        (a, c), (b, d) = self.pick(), self.pick()
        a, c = xp.broadcast_to(a[key], b.shape) * 3, np.broadcast_to(c[key], d.shape) * 3
        assert_same(*self.total)
        self.total = xp.sum(a), c.sum()
        self.keep((a + b, c + d))

    def update(self):
        (a, c), (b, d) = self.pick(), self.expression(self.pick, 1)
        a += b
        c += d

    def assign(self):
        for to, value in zip(self.pick(), self.expression(self.pick), strict=True):
            to[...] = value

    def stencil(self):
        (a, c), (b, d), (e, f) = self.window(), self.expression(self.window), self.window()
        b, d = b + 1, d + 1
        want = (d * 2).max()
        a[...], c[...] = e + b, f + d
        self.total = xp.max(b * 2), want
        if self.random.random() < 0.5:
            assert_same(*self.total)

    def mask(self):
        for to, other in zip(self.pick(), self.pick(), strict=True):
            to[other > 0] = -2

    def set_row(self):
        for x in self.pick():
            x[2] = 4

    def kernel_writes(self):
        mine, theirs = self.pick()
        MODULE.bump(mine)
        theirs += 1

    def kernel_reads(self):
        mine, theirs = self.pick()
        self.keep((MODULE.triple(mine), 3 * theirs))

    def upload(self):
        (mine, theirs), (_, source) = self.pick(), self.pick()
        gk.copy(mine, source)
        theirs[...] = source

    def export(self):
        mine, theirs = self.pick()
        if not self.device.is_gpu and self.random.random() < 0.3:
            np.from_dlpack(mine)[0] += 1
            theirs[0] += 1

    def evaluate(self):
        gk.eval(self.pick()[0], self.pick()[0])

    def read(self):
        assert_same(*self.pick())

    def run(self, length):
        steps = [self.compute] * 6 + [self.update, self.assign, self.stencil] * 2
        steps += [self.fill, self.view, self.copy, self.reduce, self.mask, self.set_row]
        steps += [self.kernel_writes, self.kernel_reads, self.upload, self.export]
        steps += [self.evaluate, self.read, self.spread]
        self.total = 0, 0
        for _ in range(length):
            with self.random.choice(self.streams):
                self.random.choice(steps)()
        for pair in (self.total, *self.pairs):
            assert_same(*pair)


@pytest.mark.parametrize("seed", range(ROUNDS or 12))
def test_on_the_interpreter(seed):
    # Every loop counts as large on this twin, so that neighbouring views share an argument.
    device = gk.device("reference")._with_target(tuned_from=0 if seed % 4 < 2 else 2**14)
    Program(device, seed).run(40)


def test_compiled(device):
    for seed in range(100, 100 + max(ROUNDS // 20, 1)):
        Program(device, seed).run(16)
