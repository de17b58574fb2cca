"""A module's `def` as a Python callable.

A def on scalars is applied to each element of its arrays. The call is a lazy operation, so it fuses
with those of `gk.array_api`.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from ..dsl import ir
from ..dsl.ir import walk
from ..dsl.signature import Argument, ConstArg, DefRef, KernelInfo, Parameter, ValueArg
from ..dsl.types import Scalar, Struct, Type
from . import creation, dtypes, values
from .arrays import transfer
from .calls import binding
from .calls.compiled import State
from .core import views
from .core.array import Array
from .device import backend_for
from .lazy.nodes import form
from .lazy.pending import backlog, pending_layout
from .structs import struct_class


class Function(binding.Definition):
    """A module's `def`. Pass it for a `const` parameter, or call it on arrays, which broadcast."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._compiled = state, state.compiled
        # By argument types, whether the call must start at once.
        self._urgent: dict[tuple[Argument, ...], bool] = {}
        self.__name__ = self.__qualname__ = name

    @cached_property
    def _info(self) -> KernelInfo:
        return self._compiled.program.describe(self.__name__)

    def _argument(self, binder: binding.Binder, param: Parameter, item: Any) -> Argument:
        if param.kind == "const":
            return binder.consts[param.name]
        if param.kind == "array" or param.mutable:
            what = binding.describe(self._info, param)
            raise TypeError(f"{what} is {param.annotation}, so only a kernel can call this def")
        if isinstance(item, Array | np.ndarray):
            return ValueArg(binder.element(param, item.dtype))
        return binder.value(param, item)

    def _value(self, param: Parameter, type: Type, item: Any) -> Any:
        """A snapshot of a number or a struct, since the call may run later."""
        compiled = self._compiled
        data = values.convert(type, item, binding.describe(self._info, param), compiled.defaults)
        if isinstance(type, Scalar):
            return values.to_numpy(type, data).item()
        assert isinstance(type, Struct)
        fields = values.fields_of(values.to_numpy(type, data)) or {}
        return struct_class(type, compiled.program.struct_defaults)(**fields)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """With no device array among the arguments it waits, and gives a NumPy value."""
        state, info = self._state, self._info
        program = state.compiled.program
        items = binding.adopt(info, binding.arrange(info, args, named), pending=True)
        binder = binding.Binder(state, self.__name__, info, items)
        arguments = tuple(map(partial(self._argument, binder), info.params, items))
        typed, _ = program.specialise(self.__name__, arguments)
        value = None if typed.returns_tuple or not typed.results else typed.results[0]
        if not (isinstance(value, ir.Expr) and isinstance(value.type, Scalar | Struct)):
            raise TypeError(f"{info.name}() must give one number or struct to be called on arrays")
        on_device = binding.backend_of(info, items)
        backend = on_device or backend_for(state.device)
        # If the module has its own arithmetic or the sanitizer, the call is not fused with other
        # operations, which would take on those settings.
        apart = state.sanitize or program.options.math != "ieee" or program.options.contract
        types = iter(param.type for param in typed.params)
        names: list[str | binding.Definition] = [self.__name__]
        texts = []
        operands: list[Any] = []
        kinds: list[dtypes.DType] = []
        for param, item, argument in zip(info.params, items, arguments, strict=True):
            if isinstance(argument, ConstArg):
                texts.append(_literal(argument.value, names, binder.modules))
                continue
            texts.append(f"{{{len(operands)}}}")
            given = next(types)
            if isinstance(item, Array | np.ndarray):
                if not isinstance(item, Array) or item.dtype != given.dtype:
                    item = creation.asarray(item, given.dtype, device=backend.device)
                operands.append(item.stored() if apart else item)
            else:
                operands.append(self._value(param, given, item))
            kinds.append(given.dtype)
        shapes = [x.shape for x in operands if isinstance(x, Array)]
        shape, dtype = views.common_shape(shapes, f"{info.name}()"), value.type.dtype
        if 0 in shape:
            result = creation.empty(shape, dtype, device=backend.device)
        else:
            call = form(f"{{f[0]}}({', '.join(texts)})", tuple(kinds), dtype, state, tuple(names))
            result = backlog.record(call, operands, pending_layout(backend, dtype, shape))
        if arguments not in self._urgent:
            self._urgent[arguments] = _cannot_wait(typed)
        if apart or self._urgent[arguments]:
            result.stored()
        return result if on_device else transfer.to_numpy(result)[()]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._state.module, self.__name__)


def _cannot_wait(typed: ir.Kernel) -> bool:
    """Whether the def reads a uniform, prints or asserts.

    Such a def is not deferred, because running it later, twice or never would show.
    """
    trees = walk.with_functions((typed.body, typed.results))
    asserts = any(check.failure.kind == "assert" for check in walk.find(trees, ir.Check))
    return asserts or bool(typed.uniforms) or walk.holds(trees, ir.Print)


def _literal(value: Any, names: list[str | binding.Definition], modules: binding.Modules) -> str:
    """A `const` argument as source. A def is passed by its place among the `names`.

    Another module's def is listed as itself, since its name means nothing in this module.
    """
    if isinstance(value, DefRef):
        guest, name = modules.owner(value.name)
        names.append(binding.Definition(guest, name) if guest in modules.guests else name)
        return f"{{f[{len(names) - 1}]}}"
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(item, names, modules)}, ' for item in value)})"
    if isinstance(value, Struct):
        raise TypeError("a struct's type can be a const argument only in a call from a kernel")
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    return str(value)
