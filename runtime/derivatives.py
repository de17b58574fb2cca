"""`gk.grad`, `gk.value_and_grad`, `gk.vjp` and `gk.jvp`.

Each runs a kernel that the compiler derives from the user's (dsl/derivatives/). That kernel takes
the user's arguments and then some of its own, and gives a flat tuple, which is arranged here.
"""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..dsl import ir
from ..dsl.signature import Derivative, Mode
from . import creation, values
from .calls import binding
from .calls.derived import Derived
from .calls.kernel import Kernel
from .core.array import Array
from .launch.explain import Report

Names = str | Sequence[str]


def _kernel(kernel: object, caller: str) -> Derived:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"gk.{caller} takes a module's kernel, not {kernel!r}")
    return Derived.of(kernel)


def _limit(memory_limit: int | None) -> int | None:
    if memory_limit is None:
        return None
    if isinstance(memory_limit, bool) or not hasattr(memory_limit, "__index__"):
        raise TypeError(f"memory_limit must be a whole number of bytes, not {memory_limit!r}")
    if operator.index(memory_limit) < 0:
        raise ValueError(f"memory_limit is {memory_limit}, but it cannot be negative")
    return min(operator.index(memory_limit), 2**62)


def _like(wrt: Names, gradients: Sequence[Any]) -> Any:
    return gradients[0] if isinstance(wrt, str) else tuple(gradients)


def _packed(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Gradient:
    """What `gk.grad` and `gk.value_and_grad` give. Call it with the kernel's arguments."""

    def __init__(self, kernel: Kernel, wrt: Names, mode: Mode, memory_limit: int | None) -> None:
        base = _kernel(kernel, mode)
        self._original, self._wrt, self._mode = kernel, wrt, mode
        self._base, self._limit = base, _limit(memory_limit)
        self._kernel = base.then(Derivative(mode, base.positions(wrt)))
        self.__name__ = f"{mode}({kernel.__name__})"
        self.__signature__ = inspect.signature(kernel).replace(
            return_annotation=inspect.Signature.empty
        )

    def _arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        items = self._base.arrange(args, named)
        return [*items, self._base.memory_limit(items) if self._limit is None else self._limit]

    def _arranged(self, results: Sequence[Any]) -> Any:
        if self._mode == "grad":
            return _like(self._wrt, results)
        return results[0], _like(self._wrt, results[1:])

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._arranged(self._kernel(*self._arguments(args, named)))

    def explain(self, /, *args: Any, **named: Any) -> Report:
        """As a kernel's `explain`."""
        return self._kernel.explain(*self._arguments(args, named))

    def dump(self, /, *args: Any, target: str | None = None, **named: Any) -> str:
        """As a kernel's `dump`."""
        return self._kernel.dump(*self._arguments(args, named), target=target)

    def __repr__(self) -> str:
        return f"<gk {self._mode} of {self._original.__name__} by {self._wrt!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, (self._original, self._wrt, self._mode, self._limit)


def grad(kernel: Kernel, wrt: Names, *, memory_limit: int | None = None) -> Gradient:
    """The gradient of a kernel whose result is one real scalar.

    `wrt` is a parameter's name, or a tuple of names for a tuple of gradients. `memory_limit` is the
    bytes that the reverse pass may keep for loops around parallel work.
    """
    return Gradient(kernel, wrt, "grad", memory_limit)


def value_and_grad(kernel: Kernel, wrt: Names, *, memory_limit: int | None = None) -> Gradient:
    """Like `grad`, but the function gives `(value, gradient)`."""
    return Gradient(kernel, wrt, "value_and_grad", memory_limit)


def jvp(
    function: Kernel | Gradient, /, *args: Any, tangents: Mapping[str, Any], **named: Any
) -> tuple[Any, Any]:
    """The outputs of a call, and how they change when arguments change at the rates `tangents`.

    `tangents` maps parameters' names to values of their arguments' types and shapes.
    """
    if not isinstance(tangents, Mapping):
        raise TypeError(f"tangents must be a dict, not {type(tangents).__name__}")
    arranged: Callable[[Sequence[Any]], Any] = _packed
    if isinstance(function, Gradient):
        base, items = function._kernel, function._arguments(args, named)
        arranged = function._arranged
    else:
        base = _kernel(function, "jvp")
        items = base.arrange(args, named)
    derived = base.then(Derivative("jvp", base.positions(tuple(tangents))))
    results = derived(*items, *tangents.values())
    half = len(results) // 2
    return arranged(results[:half]), arranged(results[half:])


class Pull:
    """The second result of `gk.vjp`. Call it with a cotangent, or None, for each output."""

    def __init__(
        self, base: Derived, items: list[Any], count: int, wrt: Names, limit: int | None
    ) -> None:
        self._base, self._items, self._wrt = base, items, wrt
        self._inputs = base.positions(wrt)
        self._limit = base.memory_limit(items) if limit is None else limit
        self._uniforms = copy.deepcopy(base.uniforms)
        self._count = count

    def _call(self, cotangents: Sequence[Any]) -> tuple[Derived, list[Any]]:
        base, count = self._base, self._count
        if len(cotangents) != count:
            raise TypeError(
                f"{base.__name__}() has {count} output{'s' * (count != 1)}, so its pull takes "
                f"as many cotangents, but {len(cotangents)} were given"
            )
        if repr(self._uniforms) != repr(base.uniforms):
            raise ValueError("a uniform has changed since gk.vjp, so the outputs are out of date")
        given = tuple(k for k, cotangent in enumerate(cotangents) if cotangent is not None)
        arrays = [self._array(k, cotangents[k]) for k in given]
        derived = base.then(Derivative("vjp", self._inputs, given))
        return derived, [*self._items, self._limit, *arrays]

    def _array(self, position: int, cotangent: Any) -> Any:
        if hasattr(cotangent, "__dlpack__"):
            return cotangent
        output = self._base.typed(self._items).results[position]
        if isinstance(output, ir.Buffer) and output.rank:
            return cotangent  # which the call refuses
        what = f"cotangent {position}"
        converted = values.convert(output.type, cotangent, what, self._base.defaults)
        return np.asarray(values.to_numpy(output.type, converted))

    def __call__(self, /, *cotangents: Any) -> Any:
        derived, items = self._call(cotangents)
        return _like(self._wrt, derived(*items))

    def explain(self, /, *cotangents: Any) -> Report:
        """As a kernel's `explain`."""
        derived, items = self._call(cotangents)
        return derived.explain(*items)

    def dump(self, /, *cotangents: Any, target: str | None = None) -> str:
        """As a kernel's `dump`."""
        derived, items = self._call(cotangents)
        return derived.dump(*items, target=target)


def _snapshot(item: Any) -> Any:
    if isinstance(item, Array):
        return creation.asarray(item, copy=True)
    return item if isinstance(item, binding.Definition) else copy.deepcopy(item)


def vjp(
    kernel: Kernel, /, *args: Any, wrt: Names, memory_limit: int | None = None, **named: Any
) -> tuple[Any, Pull]:
    """The outputs of a call, and a function from their cotangents to the gradients by `wrt`.

    That function keeps copies of the arguments, so later changes to those do not reach it.
    """
    base = _kernel(kernel, "vjp")
    items = base.adopt(base.arrange(args, named))
    outputs = base(*items)
    kept = list(map(_snapshot, items))
    return _packed(outputs), Pull(base, kept, len(outputs), wrt, _limit(memory_limit))
