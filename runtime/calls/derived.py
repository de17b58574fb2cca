"""A kernel that the compiler derives from a user's, as a Python callable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.signature import ArrayArg, Derivative, Parameter
from ...dsl.types import I64
from ..arrays import transfer
from ..core.array import Array
from ..device import backend_for
from . import binding
from .compiled import Specialisation, State
from .kernel import Kernel

_LIMIT_WITHOUT_FACTS = 2**30  # bytes, on a device that does not say how much memory it has


class Derived(Kernel):
    """The user's kernel after `steps`, the first of which turns `mut` arguments into results.

    It takes the user's arguments and then those that the steps add, and always gives a tuple.
    """

    def __new__(cls, state: State, name: str, *rest: object) -> Derived:
        made = super().__new__(cls, state, name)
        assert isinstance(made, Derived)
        return made

    def __init__(
        self, state: State, name: str, steps: tuple[Derivative, ...], added: tuple[Parameter, ...]
    ) -> None:
        super().__init__(state, name)
        self._steps, self._added, self._original = steps, added, self._info
        self.parameters = self._original.params  # the user's
        own = tuple(replace(param, mutable=False) for param in self.parameters)
        self._own_info = replace(self._original, params=own)
        self._info = replace(self._original, params=(*own, *added))
        self._written = [k for k, param in enumerate(self._original.params) if param.mutable]
        self._limits: dict[object, int] = {}
        self.uniforms, self.defaults = state.uniforms, state.compiled.defaults

    @staticmethod
    def of(kernel: Kernel) -> Derived:
        step = Derivative("outputs")
        if step not in kernel._derived:
            kernel._derived[step] = Derived(kernel._state, kernel.__name__, (step,), ())
        found: Derived = kernel._derived[step]
        return found

    def then(self, step: Derivative) -> Derived:
        if step not in self._derived:
            added = (*self._added, *self._parameters(step))
            self._derived[step] = Derived(self._state, self.__name__, (*self._steps, step), added)
        found: Derived = self._derived[step]
        return found

    def _parameters(self, step: Derivative) -> list[Parameter]:
        """Those that a step adds. `_bind` gives them their types."""
        params = [self._info.params[k] for k in binding.positions(self._info)]
        if step.mode == "jvp":
            inputs = (params[k] for k in step.inputs)
            return [replace(p, name=f"tangent of {p.name}", has_default=False) for p in inputs]
        tree = params[0].tree
        limit = Parameter("memory_limit", "value", tree, I64)
        return [limit, *(Parameter(f"cotangent {k}", "array", tree) for k in step.outputs)]

    def positions(self, wrt: str | Sequence[str]) -> tuple[int, ...]:
        """Where the parameters with these names stand among those that are not `const`."""
        names = [wrt] if isinstance(wrt, str) else wrt
        if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"wrt must be a parameter's name or a tuple of names, not {wrt!r}")
        if not names or len(set(names)) < len(names):
            raise ValueError(f"name at least one parameter, and each only once, not {wrt!r}")
        known = [param.name for param in self._original.params if param.kind != "const"]
        for name in names:
            if name not in known:
                raise ValueError(
                    f"{self.__name__}() cannot be differentiated by {name!r}; "
                    f"it takes {', '.join(map(repr, known)) or 'nothing'} at run time"
                )
        return tuple(map(known.index, names))

    def adopt(self, items: Sequence[Any]) -> list[Any]:
        """The user's arguments, with other libraries' arrays viewed as gk's or NumPy's."""
        return binding.adopt(self._own_info, items)

    def arrange(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The user's arguments in order.

        A derivative works on a copy of each `mut` argument, which would hide that another argument
        is the same array. So that is refused.
        """
        params = self._original.params
        items = binding.arrange(self._original, args, named)
        arrays = self.adopt(items) if self._written else items
        for k in self._written:
            for other, item in zip(params, arrays, strict=True):
                if other.kind == "array" and other is not params[k]:
                    if transfer.overlap(arrays[k], item):
                        raise ValueError(
                            f"{binding.describe(self._original, params[k])} is written, but it "
                            f"overlaps {other.name!r}; to differentiate, pass a copy of one of them"
                        )
        return items

    def memory_limit(self, items: Sequence[Any]) -> int:
        """Half of the memory that the call's device had free when it was first asked."""
        key = next((item.layout.backend for item in items if isinstance(item, Array)), None)
        if key is None:
            key = binding.backend_of(self._own_info, self.adopt(items))
        backend = key or backend_for(self._state.device)
        if backend not in self._limits:
            memory = backend.device.memory_info()
            # OpenCL does not say what is free, and may refuse a buffer of over a quarter.
            guess = memory.total // 4 if memory.total else _LIMIT_WITHOUT_FACTS
            known = memory.free is not None and (memory.free + memory.pooled) // 2
            self._limits[backend] = known or guess
        return self._limits[backend]

    def typed(self, items: list[Any]) -> ir.Kernel:
        """The IR for a call with these adopted arguments."""
        return self._bind((), items)[1].kernel

    def _bind(
        self, bounds: Sequence[int], items: list[Any]
    ) -> tuple[binding.Bound, Specialisation]:
        state, name, count = self._state, self.__name__, len(self._original.params)
        own = binding.Binder(state, name, self._own_info, items[:count]).bind()
        arguments = (*own.arguments, *self._steps)
        params = state.compiled.specialise(name, arguments, None, own.on_device).kernel.params
        typed = list(zip(self._added, params[len(params) - len(self._added) :], strict=True))
        added = (replace(param, type=made.type) for param, made in typed)
        info = replace(self._info, params=(*self._own_info.params, *added))
        bound = binding.Binder(state, name, info, items).bind()
        for (param, made), given in zip(typed, bound.arguments[count:], strict=True):
            if isinstance(made, ir.Buffer) and isinstance(given, ArrayArg):
                if given.rank != made.rank:
                    what = binding.describe(info, param)
                    raise ValueError(f"{what} must have {made.rank} axes, but it has {given.rank}")
        return bound, state.compiled.specialise(name, arguments, None, bound.on_device)
