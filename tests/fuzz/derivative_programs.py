"""Random programs made of what is hard to differentiate, all in `f64`.

The main generator spreads over the whole language, so few of its values depend on a float through
a loop. Here nearly all do: through nested loops with jumps, arrays that are overwritten, swapped or
made anew, stencils, shared reads, scatters and groups. No program has a race.
"""

import random
from contextlib import contextmanager

HEAD = """struct P:
    a: f64
    v: f64[3]

@reduction(identity=-inf, commutative=True)
def softer(a: f64, b: f64) -> f64:
    return logaddexp(a, b)

def settle(a: f64, b: f64) -> f64:
    for k in range(3):
        if a > b:
            return a * b
        a = sin(a) + 0.4
    return a - b

kernel total(x: f64[n, m], w: f64[m], z: f64[n], u: mut f64[n, m], v: mut f64[n, m], g: mut f64[m], r: f64, p: P, steps: int) -> f64:
    s, a = run(x, w, z, u, v, g, r, p, steps)
    return s + sum(sin(a) + u * v) + sum(g)

kernel run(x: f64[n, m], w: f64[m], z: f64[n], u: mut f64[n, m], v: mut f64[n, m], g: mut f64[m], r: f64, p: P, steps: int) -> (f64, f64[n, m]):
    a, b, h, s = copy(x), u * 0.5, copy(z), r
"""  # noqa: E501
PLANES = ["u", "v", "a", "b"]


class Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.depth, self.count = random.Random(seed), [], 1, 0

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, share):
        return self.rng.random() < share

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def under(self, line):
        self.emit(f"{line}:")
        self.depth += 1
        yield
        self.depth -= 1

    def value(self, reads, depth=2):
        """An expression of moderate size, whatever it reads."""
        if depth == 0 or self.chance(0.15):
            return self.pick(*reads)
        forms = ["sin({0} * {1})", "(0.5 * {0} - 0.3 * {1})", "tanh({0}) * {1}", "cos({0})"]
        forms += ["max({0}, {1})", "{0} / (2 + sin({1}))", "where({0} > 0.1, {1}, 0.3)"]
        form = self.pick(*forms, "settle(sin({0}), cos({1}))" if self.chance(0.2) else forms[0])
        return form.format(self.value(reads, depth - 1), self.value(reads, depth - 1))

    def loop(self, bounds, body, reads, may_be_while=True):
        """A sequential loop over `range(bounds)`, perhaps with jumps. `body` takes its index."""
        k = self.name("k")
        if may_be_while and "," not in bounds and self.chance(0.25):
            self.emit(f"{k} = -1")
            head, first = f"while {k} < {bounds} - 1", f"{k} += 1"
        else:
            head, first = f"for {k} in range({bounds})", "pass"
        with self.under(head):
            self.emit(first)
            for _ in range(2):
                if self.chance(0.15):
                    with self.under(f"if {self.value(reads, 1)} > 0.6"):
                        self.emit(self.pick("break", "continue"))
                body(k)
                if self.chance(0.6):
                    break

    # Inside an iteration

    def scalars(self, reads, own, depth, extra):
        """Changes the variables `own`. `extra` gives further reads for a loop's index."""
        target, reads = self.pick(*own), [*reads, *own]
        kind = self.pick("set", "add", *["loop", "loop", "if", "table"] * (depth > 0))
        if kind == "loop":
            bounds = self.pick("m", "m", "m - 1, -1, -1", "1, m, 2", "2")

            def body(k):
                self.scalars([*reads, *extra(k) * 2], own, depth - 1, extra)

            self.loop(bounds, body, reads)
        elif kind == "if":
            with self.under(f"if {self.value(reads, 1)} > 0"):
                self.scalars(reads, own, depth - 1, extra)
            if self.chance(0.5):
                with self.under("else"):
                    self.scalars(reads, own, depth - 1, extra)
        elif kind == "table":
            t = self.name("t")
            self.emit(self.pick(f"{t}: f64[3] = p.v * {target}", f"{t} = w[:3] * {target}"))

            def body(k):
                near = [f"{t}[({k} + 1) % 3]", f"{t}[{k} % 3]", f"p.v[{k} % 3]"]
                self.emit(f"{t}[{k} % 3] {self.pick('=', '+=')} {self.value([*reads, *near * 3])}")

            self.loop(self.pick("3", "m"), body, reads)
            self.emit(f"{target} = sin({self.pick('sum', 'max', 'prod')}({t}))")
        else:
            self.emit(f"{target} {'=' if kind == 'set' else '+='} {self.value(reads)}")

    def work(self, reads, sources, row):
        """Some work of an iteration, and an expression for its result."""
        if self.chance(0.35):
            return self.value(reads)
        own = [self.name("c") for _ in range(self.pick(1, 2))]
        for name in own:
            self.emit(f"{name} = {self.value(reads, 1)}")

        def extra(k):
            plane = self.pick(*sources)
            return [f"w[{k}]", f"{plane}[{row}, {k}]", f"{plane}[1, m - 1 - {k}]", f"w[{k} // 2]"]

        for _ in range(self.pick(1, 2)):
            self.scalars(reads, own, 2, extra)
        return self.value(own, 1)

    # Parallel loops

    def arrays(self):
        target = self.pick(*PLANES)
        return target, ["x", *(name for name in PLANES if name != target)]

    def stencil(self):
        (target, sources), i, j = self.arrays(), self.name("i"), self.name("j")
        reads = [f"{target}[{i}, {j}]", f"w[{j}]", f"z[{i} - 1]", f"h[{i}]", "r", "p.a", "w[0]"]
        for _ in range(4):
            rows = self.pick(i, f"{i} - 1", f"{i} + 1", f"n - 1 - {i}", "0")
            reads.append(f"{self.pick(*sources[:2])}[{rows}, {j} + {self.pick(-1, 0, 0, 1)}]")
        with self.under(f"for {i}, {j} in parallel(range(1, n - 1), range(1, m - 1))"):
            if self.chance(0.2):
                with self.under(f"if {self.value(reads, 1)} > 0.5"):
                    self.emit("continue")
            value = self.work(reads, sources, i)
            self.emit(f"{target}[{i}, {j}] {self.pick('=', '=', '+=')} {value}")
            self.fold(reads)

    def fold(self, reads):
        form = self.pick("s += {}", "s = max(s, {})", "s = softer(s, {})", *["pass"] * 5)
        self.emit(form.format(self.value(reads, 1)))

    def rows(self):
        (target, sources), i = self.arrays(), self.name("i")
        reads = [f"h[{i}]", f"z[{i}]", "r", f"{target}[{i}, 0]", f"{sources[1]}[{i}, 1]"]
        reads += [f"z[{i} - 1]", f"x[{i} - 1, 0]"]
        with self.under(f"for {i} in parallel(range(1, n))"):
            c = self.name("c")
            self.emit(f"{c} = {self.work(reads, sources, i)}")

            def body(k):
                near = [c, f"{target}[{i}, {k}]", f"{target}[{i}, {k} // 2]", f"w[{k}]"]
                place = self.pick(f"{target}[{i}, {k}]", f"{target}[{i}, {k}]", c, f"h[{i}]")
                self.emit(f"{place} {self.pick('=', '+=')} {self.value([*near, *reads[:3]])}")

            self.loop("m", body, reads, may_be_while=False)
            self.emit(f"h[{i}] = {self.value([c, *reads], 1)}")
            self.fold([c, *reads])

    def group(self):
        (target, sources), i = self.arrays(), self.name("i")
        with self.under(f"for {i} in parallel(range(1, n))"):
            c, row = self.name("c"), self.name("row")
            self.emit(f"{c} = h[{i}] * r")
            self.emit(f"{row} = sin({self.pick(*PLANES)}[{i}] + w)")
            for _ in range(self.pick(1, 2, 3)):
                j, total = self.name("j"), self.name("c")
                reads = [c, f"{target}[{i}, {j}]", f"{row}[{j}]", f"w[{j}]", f"x[{i}, {j}]"]
                reads += [f"z[{i}]", f"z[{i} - 1]", f"x[{i} - 1, {j}]"]
                self.emit(f"{total} = 0.0")
                with self.under(f"for {j} in parallel(m)"):
                    place = self.pick(f"{target}[{i}, {j}]", f"{row}[{j}]")
                    self.emit(f"{place} = {self.work(reads, sources, i)}")
                    self.emit(
                        self.pick("{0} += {1}", "{0} = max({0}, {1})").format(
                            total, self.value(reads, 1)
                        )
                    )
                self.emit(f"{c} = sin({total}) + {row}[0]")
            self.emit(f"h[{i}] = {c}")

    def scatter(self):
        i, j, source = self.name("i"), self.name("j"), self.pick(*PLANES)
        reads = [f"{source}[{i}, {j}]", f"{source}[({i} * 3) % n, {j} // 2]", f"w[{j}]"]
        place = self.pick(f"g[({i} + {j}) % m]", f"g[{j}]", f"h[{i} // 2]")
        with self.under(f"for {i}, {j} in parallel(n, m)"):
            form = self.pick("{0} += 0.2 * {1}", "{0} = min({0}, {1})")
            self.emit(form.format(place, self.work(reads, PLANES, i)))

    # The kernel's own statements

    def statement(self, depth):
        first, second, third = self.rng.sample(PLANES, 3)
        reads = ["s", "r", f"{first}[1, 1]", "g[0]"]
        kinds = [
            self.stencil,
            self.stencil,
            self.rows,
            self.group,
            self.scatter,
            "arrays",
            "arrays",
        ]
        kind = self.pick(*kinds, *["loop", "loop", "if"] * (depth > 0))
        if kind == "loop":

            def body(k):
                self.statement(depth - 1)
                self.emit(f"s = sin(s + x[{k} % n, 0])" if self.chance(0.3) else "pass")
                if self.chance(0.5):
                    self.emit(f"{first}, {second} = {second}, {first}")

            self.loop("steps" if depth == 2 else "2", body, reads)
        elif kind == "if":
            with self.under(f"if {self.pick('steps % 2 == 0', self.value(reads, 1) + ' > 0')}"):
                self.statement(depth - 1)
        elif kind == "arrays":
            whole = self.value([first, second, "x", "w", "g", "h[:, None]", "s"])
            forms = [
                f"{first}[:] = sin({whole} + {third})",
                f"g[:] = cos(mean({first}, axis=0) * w)",
            ]
            forms += [
                f"{first}[1:] += 0.3 * {second}[:-1] * {first}[:-1]",
                f"s = sin(sum({first} * w))",
            ]
            forms += [f"h[:] = tanh({first} @ g)", f"b, a = a, sin({whole} + b)"]
            self.emit(self.pick(*forms))
        else:
            kind()


def program(seed):
    writer = Writer(seed)
    for _ in range(writer.pick(1, 2, 2, 3)):
        writer.statement(2)
    return HEAD + "\n".join([*writer.lines, "    return s + sum(h * z), a + 0.5 * b\n"])
