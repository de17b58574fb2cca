"""Arguments for a generated program."""

from dataclasses import dataclass, replace

import gk
import gk.array_api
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
    # These have a third size, `d`: the terms in each sum of a product, or a volume's last axis.
    "matrices": [
        *((n, m, d) for n, m in [(9, 12), (34, 5), (4, 68), (130, 2)] for d in (33, 48)),
        *[(33, 36, 35), (66, 40, 40), (3, 7, 8), (16, 16, 16), (40, 9, 3), (8, 8, 32)],
        *[(1, 40, 35), (37, 1, 64), (4, 8, 130), (3, 5, 1100), (12, 11, 1030)],
    ],
    "deep matrices": [(32, 32, 1024), (33, 36, 1100), (66, 32, 1300), (32, 31, 1024)],
    "volumes": [(16, 24, 136), (17, 27, 141), (24, 24, 44), (13, 26, 72), (10, 11, 20)],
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
    """How an argument lies in a larger array, all of which is compared afterwards.

    Along an axis whose step is 0, one element is broadcast to the length that `shape` gives.
    """

    steps: tuple
    margins: tuple
    transposed: bool
    shape: tuple = ()

    @classmethod
    def draw(cls, rng, rank, plain):
        if plain:
            return cls((1,) * rank, ((0, 0),) * rank, False)
        steps = rng.choice([1, 1, 1, 1, 2, -1], rank).tolist()
        margins = rng.choice([0, 0, 1, 3, 4], (rank, 2)).tolist()
        return cls(steps, margins, rank == 2 and rng.random() < 0.25)

    def broadcast(self, rng):
        return replace(self, steps=tuple(step * (rng.random() < 0.4) for step in self.steps))

    @property
    def around(self):
        axes = zip(self.shape, self.steps, self.margins, strict=True)
        whole = [a + (n * abs(step) if step else 1) + b for n, step, (a, b) in axes]
        return whole[::-1] if self.transposed else whole

    def of(self, whole):
        part = self.stored(whole)
        if all(self.steps):
            return part
        return (np if isinstance(whole, np.ndarray) else gk.array_api).broadcast_to(
            part, self.shape
        )

    def stored(self, whole):
        if self.transposed:
            whole = whole.T
        window = (slice(a, n - b) for n, (a, b) in zip(whole.shape, self.margins, strict=True))
        return whole[tuple(window)][tuple(slice(None, None, step or 1) for step in self.steps)]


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
    first = dict(zip("nmd", pick(planes), strict=False), k=pick([1, 3, 8, 8, 13]))
    if program.planes == "products" and rng.random() < 0.8:  # too long to be written out
        first["k"] = pick([33, 35, 40, 48])
    first_views = [View.draw(rng, len(shape), plain) for _, _, shape in program.arrays]
    read_only = [k for k, (name, _, _) in enumerate(program.arrays) if name in program.read_only]
    if rng.random() < 0.2:
        for k in read_only:
            first_views[k] = first_views[k].broadcast(rng) if rng.random() < 0.5 else first_views[k]
    first_scalars = scalars()
    for number in range(count):
        sizes, views, values = dict(first), list(first_views), first_scalars
        changes = ["size", "size", "size", "sizes", "view", "broadcast", "scalars"]
        change = pick(changes) if number else None
        if change == "size":
            name = pick(["m", *sizes])
            size = sizes[name]
            sizes[name] = pick([size + 1, size - 1, size + 2, size + 4, size * 2, size // 2, 1, 0])
        elif change == "sizes":
            sizes |= zip("nmd", pick(planes), strict=False)
        elif change == "view":
            k = rng.integers(len(views))
            views[k] = View.draw(rng, len(views[k].steps), False)
        elif change == "broadcast":  # an array that was broadcast is no longer, or the reverse
            k = pick([k for k in read_only if not all(views[k].steps)] or read_only)
            usual = replace(views[k], steps=tuple(step or 1 for step in views[k].steps))
            views[k] = usual.broadcast(rng) if usual == views[k] else usual
        elif change == "scalars":
            values = scalars()
        starts, entries = _starts(rng, sizes["n"])
        lengths = sizes | {"n + 1": len(starts), "n + m": sizes["n"] + sizes["m"], "l": entries}
        wholes = []
        with np.errstate(all="ignore"):
            for k, (name, type, shape) in enumerate(program.arrays):
                shape = tuple(int(lengths.get(n, n)) for n in shape)
                view = views[k] = replace(views[k], shape=shape)
                dtype = np.dtype(dtypes.get(type) or getattr(module, type).dtype)
                wholes.append(whole := _values(rng, dtype, view.around))
                part = view.stored(whole)
                if name.startswith("starts"):
                    part[:] = starts[: len(part)]
                elif name.startswith("columns"):
                    part[:] = _columns(rng, len(part), sizes["m"])
            uniforms = {}
            if hasattr(module, "level"):
                uniforms["level"] = _values(rng, np.asarray(module.level).dtype, ())[()]
        yield Call(sizes, wholes, views, values, uniforms, region(), resident)
