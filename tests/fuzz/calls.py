"""Arguments for a generated program."""

from dataclasses import dataclass

import gk
import numpy as np
from harness import DTYPES

PLANES = [(1, 1), (2, 3), (5, 4), (7, 16), (8, 8), (33, 20), (36, 64), (17, 131), (40, 36), (64, 1)]
PLANES += [(1, 70), (3, 1100), (2, 2052), (300, 5), (130, 132), (70, 64), (9, 12), (12, 33)]
SMALL_PLANES = [(n, m) for n, m in PLANES if n * m <= 1500]
# For idioms: sizes that pass the edges of their tiles, with loops too long to be written out.
PLANES_FOR = {
    "products": [(3, 7), (5, 36), (34, 5), (130, 2), (2, 132), (8, 8), (9, 12), (4, 68), (16, 16)],
    "rows": [(37, 35), (8, 64), (133, 34), (5, 259), (2, 1031), (16, 40), (9, 12), (1, 70)],
    "tiles": [(33, 20), (9, 70), (66, 9), (130, 5), (5, 132), (32, 32), (8, 8), (16, 64), (3, 7)],
    "boxes": [(40, 136), (43, 141), (18, 270), (72, 72), (12, 33)],
}
INTEGERS = [0, 1, 1, 2, 3, 5, 17, -1, -2, 63, 64, 2**30, 2**31 - 1, -(2**31)]
LONG_INTEGERS = [2**32 + 1, 2**44 + 1, 2**63 - 1, -(2**63)]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1.0, 3e38]


def _values(rng, dtype, shape):
    values = np.zeros(shape, dtype)
    if dtype.names:
        for name in dtype.names:
            values[name] = _values(rng, dtype[name].base, values[name].shape)
    elif dtype.kind == "c":
        values.real, values.imag = rng.standard_normal((2, *shape))
    elif dtype.kind == "f":
        values[...] = rng.standard_normal(shape) * rng.choice([1, 10])
        if rng.random() < 0.1:
            values[...] = np.where(rng.random(shape) < 0.05, rng.choice(SPECIAL, shape), values)
    elif dtype.kind == "b":
        values[...] = rng.random(shape) < 0.5
    elif rng.random() < 0.25:
        limits = np.iinfo(dtype)
        values[...] = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    else:
        values[...] = rng.integers(-2 * (dtype.kind == "i"), 12, shape)
    return values


def _starts(rng, rows):
    """Where each sparse row starts, and the number of entries. Some rows are empty or long."""
    lengths = rng.integers(0, rng.choice([2, 6, 6, 20]), rows)
    for _ in range(rng.choice([0, 0, 1, 2]) if rows else 0):
        lengths[rng.integers(rows)] = rng.choice([31, 64, 70, 128, 129, 300, 1030, 4100])
    starts = np.cumsum([rng.choice([0, 0, 3]), *lengths])
    entries = starts[-1] + rng.choice([0, 0, 2])
    if rng.random() < 0.15:  # rows that overlap or run backwards
        starts[rng.integers(rows + 1)] = rng.integers(entries + 1)
    if rng.random() < 0.05:
        starts[rng.integers(rows + 1)] = entries + 1
    return starts, int(entries)


def _columns(rng, count, limit):
    columns = rng.integers(0, max(limit, 1), count)
    if count and rng.random() < 0.1:
        columns[rng.integers(count)] = rng.choice([-1, limit, 2 * limit])
    return columns


@dataclass(frozen=True)
class View:
    """How an argument lies in a larger array, all of which is compared afterwards."""

    steps: tuple
    margins: tuple
    transposed: bool

    @classmethod
    def draw(cls, rng, rank, plain):
        if plain:
            return cls((1,) * rank, ((0, 0),) * rank, False)
        steps = rng.choice([1, 1, 1, 1, 2, -1], rank).tolist()
        margins = rng.choice([0, 0, 1, 3, 4], (rank, 2)).tolist()
        return cls(steps, margins, rank == 2 and rng.random() < 0.25)

    def around(self, shape):
        axes = zip(shape, self.steps, self.margins, strict=True)
        whole = [a + n * abs(step) + b for n, step, (a, b) in axes]
        return whole[::-1] if self.transposed else whole

    def of(self, whole):
        if self.transposed:
            whole = whole.T
        window = (slice(a, n - b) for n, (a, b) in zip(whole.shape, self.margins, strict=True))
        return whole[tuple(window)][tuple(slice(None, None, step) for step in self.steps)]


@dataclass(frozen=True)
class Call:
    sizes: dict
    wholes: list
    views: list
    scalars: list
    uniforms: dict
    region: tuple | None
    resident: int | None  # the scalar that is passed as an array on the device

    def __str__(self):
        return f"{self.sizes}, scalars {self.scalars}, region {self.region}, {self.views}"

    def run(self, module, device):
        """Gives the results, followed by the larger arrays that hold the arguments."""
        wholes = [gk.asarray(whole, device=device, copy=True) for whole in self.wholes]
        views = [view.of(whole) for view, whole in zip(self.views, wholes, strict=True)]
        scalars = list(self.scalars)
        if self.resident is not None:
            scalars[self.resident] = gk.asarray(np.array(scalars[self.resident]), device=device)
        for name, value in self.uniforms.items():
            setattr(module, name, value)
        try:
            results = module.run(*views, *scalars, region=self.region)
        finally:
            device.synchronize()
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        return tuple(map(np.asarray, (*results, *wholes)))

    def run_as_python(self, oracle):
        wholes = [whole.copy() for whole in self.wholes]
        views = [view.of(whole) for view, whole in zip(self.views, wholes, strict=True)]
        results = oracle.run(*views, *self.scalars, uniforms=self.uniforms, region=self.region)
        return tuple(map(np.asarray, (*results, *wholes)))


def calls(program, module, seed, count):
    """A first call, then calls that differ from it in what guards test: sizes, strides, scalars."""
    rng = np.random.default_rng(seed)
    real = np.float64 if program.options["precision"] == "double" else np.float32
    dtypes = {**DTYPES, "bool": bool, "real": real}

    def pick(options):
        return options[rng.integers(len(options))]

    def scalars():
        s, t = np.int64(pick(INTEGERS + LONG_INTEGERS)), np.int32(pick(INTEGERS))
        record = [_values(rng, module.S.dtype, ())[()]] if "q" in program.scalars else []
        return [s, t, np.float32(pick([0.0, 1.5, -3.0, 1e10])), *record]

    def region():
        axes = [0, 3, slice(None), slice(1, None), slice(2, 7), slice(0, 40, 2), slice(1, 999, 3)]
        return tuple(pick(axes) for _ in range(program.region_rank)) or None

    # The oracle runs iterations one by one, and packs and tiles are for straight code.
    planes = PLANES if program.straight or rng.random() < 0.2 else SMALL_PLANES
    planes = PLANES_FOR.get(program.planes, planes)
    plain, resident = rng.random() < 0.6, pick([0, 1, 2, *[None] * 17])
    first = dict(zip("nm", pick(planes), strict=True), k=pick([1, 3, 8, 8, 13]))
    if program.planes == "products" and rng.random() < 0.8:  # too long to be written out
        first["k"] = pick([33, 35, 40, 48])
    first_views = [View.draw(rng, len(shape), plain) for _, _, shape in program.arrays]
    first_scalars = scalars()
    for number in range(count):
        sizes, views, values = dict(first), list(first_views), first_scalars
        change = pick(["size", "size", "size", "sizes", "view", "scalars"]) if number else None
        if change == "size":
            name = pick("nmmk")
            size = sizes[name]
            sizes[name] = pick([size + 1, size - 1, size + 2, size + 4, size * 2, size // 2, 1, 0])
        elif change == "sizes":
            sizes |= zip("nm", pick(planes), strict=True)
        elif change == "view":
            k = rng.integers(len(views))
            views[k] = View.draw(rng, len(views[k].steps), False)
        elif change == "scalars":
            values = scalars()
        starts, entries = _starts(rng, sizes["n"])
        lengths = sizes | {"n + 1": len(starts), "n + m": sizes["n"] + sizes["m"], "l": entries}
        wholes = []
        with np.errstate(all="ignore"):
            for (name, type, shape), view in zip(program.arrays, views, strict=True):
                shape = [int(lengths.get(n, n)) for n in shape]
                dtype = np.dtype(dtypes.get(type) or getattr(module, type).dtype)
                wholes.append(whole := _values(rng, dtype, view.around(shape)))
                if name.startswith("starts"):
                    view.of(whole)[:] = starts
                elif name.startswith("columns"):
                    view.of(whole)[:] = _columns(rng, shape[0], sizes["m"])
            uniforms = {}
            if hasattr(module, "level"):
                uniforms["level"] = _values(rng, np.asarray(module.level).dtype, ())[()]
        yield Call(sizes, wholes, views, values, uniforms, region(), resident)
