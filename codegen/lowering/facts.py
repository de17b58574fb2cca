"""What lowering may assume about a launch, and the guard that keeps the assumptions true.

A variant is made for one sample launch, but it should serve many. So a pass never sees the sample's
sizes, strides or addresses. It can only ask yes-or-no questions, and each answer is recorded:

    facts.ask(stride == 4)      # yes in the sample: the pass may treat the array as contiguous
    facts.ask(n % 4 == 0)       # no: the pass writes code for a ragged end

The guard is then `stride == 4 and not n % 4 == 0`. Any launch that passes the guard would have
given the same answers, and so the same source. A launch that fails it gets another variant.

Each question may double the number of variants, so a pass should ask few. When it needs a value and
not a decision, it calls `param`, and the host passes the value as an argument. When "no" is always
right and costs little, it calls `hope`: a site that keeps meeting new sizes then gets a general
variant, which answers no to all such questions and leaves them out of its guard.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import BOOL, I64, Scalar, is_integer
from ..plan import BufferSample, Misalignment, Offset, Sample

# A site has variants for this many combinations of small sizes. Then it stops pinning new ones.
_MOST_PINNED = 3
# A site whose loops take their lengths from arguments has this many variants before a general one.
_MOST_PARTICULAR = 2


def evaluate(
    expr: ir.Expr, buffers: Mapping[ir.Buffer, BufferSample], scalars: Mapping[ir.Var, Any]
) -> ir.Expr:
    """Folds a host expression as far as the given values allow."""

    def fold(node: ir.Node) -> Any:
        match node:
            case ir.Var() if node in scalars:
                return build.const(node.type, scalars[node])
            case ir.Dim() if node.buffer in buffers:
                return build.index(buffers[node.buffer].shape[node.axis])
            case ir.Stride():
                return build.index(buffers[node.buffer].strides[node.axis])
            case Misalignment():
                return build.index(buffers[node.buffer].misalignment)
            case Offset():
                return build.index(buffers[node.buffer].offset)
        return build.refold(node)

    return walk.rewrite(expr, fold)


class Facts:
    """Answers questions from a sample launch. Every answer, yes or no, joins the guard.

    `params` maps each argument that `param` has added to the host expression that gives its value.
    """

    def __init__(self, scalars: tuple[ir.Var, ...], sample: Sample) -> None:
        self._sample = sample
        self._scalars = {v for v in scalars if is_integer(v.type) or v.type is BOOL}
        self._answers: dict[ir.Expr, bool] = {}
        self._named: dict[ir.Expr, ir.Var] = {}
        self.params: dict[ir.Var, ir.Expr] = {}
        self.pinned: dict[ir.Expr, int] = {}
        self.is_general = False

    @property
    def guard(self) -> tuple[ir.Expr, ...]:
        return tuple(q if yes else build.op("not", q) for q, yes in self._answers.items())

    def is_host(self, expr: ir.Expr) -> bool:
        """Whether `expr` is an integer or a bool that the host knows at launch."""
        if expr.type is not BOOL and not is_integer(expr.type):
            return False
        if isinstance(expr, ir.Var):
            return expr in self._scalars or expr in self.params
        if isinstance(expr, ir.Op):
            return all(map(self.is_host, expr.args))
        if isinstance(expr, ir.Select):
            return all(map(self.is_host, (expr.condition, expr.then, expr.otherwise)))
        if isinstance(expr, ir.Dim):
            return expr.buffer in self._sample.buffers
        return isinstance(expr, ir.Const | ir.Stride | Misalignment | Offset)

    def on_host(self, expr: ir.Expr) -> ir.Expr:
        """`expr` with each variable from `param` replaced by its host expression."""
        return walk.rewrite(
            expr, lambda n: self.params.get(n, n) if isinstance(n, ir.Var) else build.refold(n)
        )

    def ask(self, condition: ir.Expr) -> bool:
        """Whether the condition holds. If the host cannot evaluate it, the answer is no."""
        if not self.is_host(condition):
            return False
        question = self.on_host(condition)
        if isinstance(question, ir.Const):
            return bool(question.value)
        if question not in self._answers:
            answer = evaluate(question, self._sample.buffers, self._sample.scalars)
            assert isinstance(answer, ir.Const)
            self._answers[question] = answer.value
        return self._answers[question]

    def ask_all(self, conditions: list[ir.Expr]) -> bool:
        """Whether all the conditions hold.

        They are asked as one question, so one variant serves all the launches in which any of them
        fails.
        """
        return self.ask(build.balanced("and", conditions, build.TRUE))

    def hope(self, *conditions: ir.Expr) -> bool:
        """As `ask_all`, for a caller whose code for "no" is right even if the conditions hold."""
        question = build.balanced("and", list(conditions), build.TRUE)
        return self.on_host(question) == build.TRUE if self.is_general else self.ask(question)

    def at_most(self, value: ir.Expr, limit: int) -> bool:
        return self.ask(build.op("le", build.cast(value, I64), limit))

    def at_least(self, value: ir.Expr, limit: int) -> bool:
        return self.ask(build.op("ge", build.cast(value, I64), limit))

    @staticmethod
    def within(value: ir.Expr, limit: int) -> ir.Expr:
        """The condition that an integer lies between `-limit` and `limit`."""
        assert isinstance(value.type, Scalar)
        least, most = max(-limit, value.type.limits[0]), min(limit, value.type.limits[1])
        return build.op("and", build.op("ge", value, least), build.op("le", value, most))

    def meet(self, sizes: Iterable[ir.Var], most: int) -> list[ir.Var]:
        """Notes the sizes that set the lengths of loops and arrays. Gives those that may be pinned.

        They all may until the site has met a few combinations of them, in which values above `most`
        count as one. After that, only those combinations may, and a size that has never changed.
        """
        now = {size: min(self._sample.scalars[size], most + 1) for size in sizes}
        met = [tuple(map(earlier.get, now)) for earlier in self._sample.pinned]
        self.pinned.update(now.items())
        has_room, is_new = len(set(met)) < _MOST_PINNED, tuple(now.values()) not in met
        small = [size for size in now if now[size] <= most]
        self.is_general = len(met) >= _MOST_PARTICULAR and not (has_room and is_new and small)
        if has_room:
            return list(now)
        return [size for size in small if not is_new or self._values(size) == {now[size]}]

    def _values(self, size: ir.Expr) -> set[int]:
        return {earlier[size] for earlier in self._sample.pinned if size in earlier}

    def may_pin(self, stride: ir.Expr) -> bool:
        """Whether earlier variants leave room for one more that is made for one `stride` alone."""
        return len(self._values(stride)) < _MOST_PINNED

    def pin(self, value: ir.Expr) -> ir.Const:
        """The host's `value` as a constant. The variant is then for that value alone."""
        answer = evaluate(value, self._sample.buffers, self._sample.scalars)
        assert isinstance(answer, ir.Const)
        self.ask(build.op("eq", value, answer))
        self.pinned[value] = answer.value
        return answer

    @contextmanager
    def attempt(self) -> Iterator[list[bool]]:
        """Drops from the guard the dead ends of a search that succeeds.

        The caller appends True to the list if it has succeeded. Its success rests only on the
        questions that were answered yes, so the others are forgotten.
        """
        mark = len(self._answers)
        outcome: list[bool] = []
        yield outcome
        if outcome == [True]:
            new = [self._answers.popitem() for _ in range(len(self._answers) - mark)]
            self._answers.update((q, yes) for q, yes in reversed(new) if yes)

    def param(self, name: str, expr: ir.Expr) -> ir.Expr:
        """An argument that the host sets to `expr`. A constant or a variable stands for itself."""
        value = self.on_host(expr)
        if isinstance(value, ir.Const | ir.Var):
            return value
        if value not in self._named:
            self._named[value] = ir.Var(value.type, name)
            self.params[self._named[value]] = value
        return self._named[value]
