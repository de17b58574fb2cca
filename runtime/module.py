"""Loading a `.gk` file as a module."""

from __future__ import annotations

import copy
import difflib
import os
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..dsl import ir
from ..dsl.signature import Math, Options, Precision
from ..dsl.types import Fixed, Scalar, Struct
from . import structs, values
from .cache.programs import CachedProgram
from .calls import binding
from .calls.compiled import Compiled, State, builtin_state
from .calls.kernel import Kernel
from .core.backend import Device
from .device import check_spec
from .function import Function


class _GenericStruct:
    """A generic struct. Subscript it with dtypes for its class, as in `m.Pair[np.float32]`."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self.__doc__ = state.compiled.program.structs[name].doc

    def __getitem__(self, types: Any) -> type[structs.StructValue]:
        program = self._state.compiled.program
        count = len(program.structs[self._name].type_params)
        given = types if isinstance(types, tuple) else (types,)
        args = binding.constant(given, self._name, binding.Modules(self._state).refer)
        if len(args) != count or not all(isinstance(arg, Scalar | Struct) for arg in args):
            raise TypeError(f"{self._name}[...] takes {count} dtype{'s' * (count > 1)}")
        type = program.struct_type(self._name, args)
        return structs.struct_class(type, program.struct_defaults, self.__doc__)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        raise TypeError(
            f"{self._name} is generic; give its types, as in {self._name}[np.float32](...)"
        )


def _present(value: Any, defaults: structs.Declared) -> Any:
    """A constant as Python sees it."""
    if isinstance(value, ir.Const):
        data = values.to_numpy(value.type, values.from_constant(value)).tobytes()
        return structs.present(value.type, memoryview(data), defaults)
    if isinstance(value, Struct):
        return structs.struct_class(value, defaults)
    if isinstance(value, Scalar | Fixed):
        return value.dtype
    return tuple(_present(item, defaults) for item in value) if isinstance(value, tuple) else value


class Module:
    """A checked file. Its kernels, defs, structs, constants and uniforms are its attributes."""

    # The state's attribute has a mangled name, so that the file may use any name for its own.
    __slots__ = ("__dict__", "__state", "__weakref__")
    __state: State

    def __init__(self, state: State) -> None:
        state.module, program = self, state.compiled.program
        object.__setattr__(self, "_Module__state", state)
        names, defaults = vars(self), program.struct_defaults
        names["__doc__"] = program.doc
        names.update({name: Function(state, name) for name in program.defs})
        for name, value in program.constants.items():
            names[name] = _present(binding.with_module(value, state), defaults)
        for name, info in program.structs.items():
            if info.type is None:
                names[name] = _GenericStruct(state, name)
            else:
                names[name] = structs.struct_class(info.type, defaults, info.doc)
        names.update({name: Kernel(state, name) for name in program.kernels})

    def __getattr__(self, name: str) -> Any:
        state = self.__state
        program = state.compiled.program
        if name not in program.uniforms:
            close = difflib.get_close_matches(name, dir(self), 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise AttributeError(f"{program.name} has no {name!r}{hint}")
        info = program.uniforms[name]
        type, value = info.default.type, state.uniforms[info.key]
        if values.is_real(type):
            return type.dtype.type(value)
        return structs.present(type, memoryview(value), state.compiled.program.struct_defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__state
        program = state.compiled.program
        if name not in program.uniforms:
            known = ", ".join(program.uniforms) or "none"
            raise AttributeError(
                f"only a uniform can be set, not {name!r}; {program.name} has {known}"
            )
        info = program.uniforms[name]
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            value = np.asarray(value)
        what = f"the uniform {name!r}"
        converted = values.convert(info.default.type, value, what, state.compiled.defaults)
        if isinstance(converted, bytes):
            memoryview(state.uniforms[info.key])[:] = converted
        else:
            state.uniforms[info.key] = converted

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{name!r} cannot be deleted from a module")

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__state.compiled.program.uniforms]

    def __repr__(self) -> str:
        return f"<gk module {self.__state.compiled.program.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__state
        program = state.compiled.program
        # The source is pickled to bytes, so that it can be the key of `_recompile`'s cache. The
        # path is never opened. It is kept because generated source names it, so that workers which
        # get the same path share cached binaries.
        files = dict(program.files)
        source = pickle.dumps((program.text, program.name, program.path, program.options, files))
        return _restore, (source, state.device, state.sanitize, state.uniforms)


@lru_cache(maxsize=32)
def _recompile(source: bytes) -> Compiled:
    """Cached, since a worker may get the same kernel with every task."""
    text, name, path, options, files = pickle.loads(source)
    program = CachedProgram.from_text(text, name, options, files=files, path=path, checked=True)
    return Compiled(program)


def _restore(
    source: bytes, device: Device | str | None, sanitize: bool, uniforms: dict[str, Any]
) -> Module:
    state = State(_recompile(source), device, _sanitizing(sanitize))
    state.uniforms.update(copy.deepcopy(uniforms))
    return Module(state)


def _sanitizing(asked: bool) -> bool:
    return asked or os.environ.get("GK_SANITIZE", "0") not in ("", "0")


def _override(value: Any) -> Any:
    """A constant's new value, copied, since kernels are compiled later."""
    if isinstance(value, binding.Definition):
        raise TypeError(f"constants cannot hold {value!r}; pass it for a const parameter instead")
    if isinstance(value, structs.StructValue):
        return np.array(value)
    if isinstance(value, Mapping):
        return {name: _override(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_override, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def build(
    check: Callable[[Options], CachedProgram],
    device: Device | str | None = None,
    precision: Precision = "single",
    math: Math = "ieee",
    checks: bool = True,
    sanitize: bool = False,
    constants: Mapping[str, Any] | None = None,
    contract: bool = False,
) -> Module:
    """The module of the program that `check` gives for these options."""
    check_spec(device)
    if not isinstance(constants, Mapping | None):
        raise TypeError(f"constants must be a dict, not {type(constants).__name__}")
    overrides = {name: _override(value) for name, value in (constants or {}).items()}
    program = check(Options(precision, math, bool(checks), overrides, bool(contract)))
    return Module(State(Compiled(program), device, _sanitizing(sanitize)))


def load(
    path: str | os.PathLike[str],
    *,
    device: Device | str | None = None,
    precision: Precision = "single",
    math: Math = "ieee",
    checks: bool = True,
    sanitize: bool = False,
    constants: Mapping[str, Any] | None = None,
    contract: bool = False,
) -> Module:
    """Checks a `.gk` file and gives it as a module. No device is opened."""
    check = partial(CachedProgram.load, Path(path))
    return build(check, device, precision, math, checks, sanitize, constants, contract)


def compile(
    source: str,
    *,
    name: str = "<source>",
    device: Device | str | None = None,
    precision: Precision = "single",
    math: Math = "ieee",
    checks: bool = True,
    sanitize: bool = False,
    constants: Mapping[str, Any] | None = None,
    contract: bool = False,
) -> Module:
    """Like `load`, for source in a string. Errors call it `name`."""
    if not isinstance(source, str):
        raise TypeError(
            f"source must be a string, not {type(source).__name__}; gk.load reads files"
        )
    check = partial(CachedProgram.from_text, source, name)
    return build(check, device, precision, math, checks, sanitize, constants, contract)


def load_builtin(path: Path) -> Module:
    """A file of gk's own kernels, which `GK_SANITIZE` does not apply to."""
    return Module(builtin_state(path))
