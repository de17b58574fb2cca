"""A kernel as a Python callable.

Every call ends the same way: an `Entrance` converts the scalars, and `Runner.using` runs the host
program. What varies is how much must be checked first.

1. `__call__` looks up the arguments' kinds and classes. If an earlier call had the same, and no
   written array's span of addresses meets another's, nothing is left to check. Plain PyTorch and
   CuPy arrays are first viewed as gk's (see arrays/direct.py), so this holds for them too.
2. Otherwise `_slow` views any library's arrays as gk's, and starts lazy ones. It looks again,
   with a key that also says how the arrays overlap. On a CPU device it does the same for NumPy
   arrays, in a table of their own.
3. Otherwise `_checked` checks everything, compiles if it must, and copies what is not on the
   device. If it copied nothing, it adds the call to the table.
"""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ...dsl import ir
from ...dsl.signature import KernelInfo
from .. import regions
from ..core import hooks, scope
from ..core.array import Array
from ..core.backend import Backend
from ..device import backend_for
from ..launch.explain import DryRun, Report
from . import binding, call, dispatch
from .compiled import Specialisation, State, builtin_state

_MOST_LAYOUTS = 2048
_TARGETS = ("opencl", "cuda", "ir", "header")


class Kernel:
    """A module's kernel. Call it with its arguments, and optionally `region=`."""

    def __new__(cls, state: State, name: str) -> Kernel:
        # Each kernel gets a class of its own, because Python looks for `__call__` on the class, and
        # each kernel's is generated.
        members = {
            "__module__": cls.__module__,
            "__doc__": state.compiled.program.kernels[name].doc,
        }
        kernel: Kernel = object.__new__(type(cls.__name__, (cls,), members))
        return kernel

    def __init__(self, state: State, name: str) -> None:
        self._state, self._info = state, state.compiled.program.kernels[name]
        self.__name__ = self.__qualname__ = name
        self.__doc__ = self._info.doc
        self._table: dispatch.Table = {}
        self._entrances: dict[object, dispatch.Entrance] = {}
        self._derived: dict[object, Any] = {}  # the kernels that derived.py has made of this one
        # Like the table, for calls in which a CPU device works on NumPy arrays in place.
        self._on_host: dict[object, tuple[dispatch.Entrance, ir.Kernel]] = {}

    def __call__(self, /, *args: Any, region: Any = None, **named: Any) -> Any:
        # Only the first call comes here, so that loading a file writes no code for unused kernels.
        front, self._key = dispatch.front(self._info, self._table, self._slow)
        type(self).__call__ = staticmethod(front)  # type: ignore[method-assign]
        return front(*args, region=region, **named)

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self._info, self._state)

    def _bind(
        self, bounds: Sequence[int], items: list[Any]
    ) -> tuple[binding.Bound, Specialisation]:
        compiled = self._state.compiled
        bound = binding.Binder(self._state, self.__name__, self._info, items).bind()
        rank = len(bounds) // 3 or None
        return bound, compiled.specialise(self.__name__, bound.arguments, rank, bound.on_device)

    def _slow(self, bounds: tuple[int, ...], *args: Any) -> Any:
        """A call that `front` did not find, or whose arrays may overlap."""
        items = binding.adopt(self._info, args)
        try:
            run = self._table[self._exact_key(bounds, items)]
        except (KeyError, AttributeError, TypeError):
            run = self._again_on_host if self._on_host else self._checked
        return run(bounds, *items)

    def _host_backend(self) -> Backend:
        """The device for a call with no device array."""
        return backend_for("reference" if self._state.sanitize else self._state.device)

    def _again_on_host(self, bounds: tuple[int, ...], *items: Any) -> Any:
        """Skips `_checked` if it has had a call like this one, on NumPy arrays."""
        if scope.recording() or any(isinstance(item, Array) for item in items):
            return self._checked(bounds, *items)
        backend = self._host_backend()
        views = call.shared(self._info, backend, items)
        key = views and self._table_key(bounds, views)
        if not (views and (known := self._on_host.get(key))):
            return self._checked(bounds, *items)
        entrance, kernel = known
        runner, inputs = scope.runner(backend), entrance.inputs(bounds, *views)
        reads, writes = call.by_access(self._info, views)
        # This waits, because the memory is shared with the host.
        results, _ = runner.using(reads, writes, entrance.program, (runner, *inputs))
        return call.host_results(kernel, results, self._state.compiled.program.struct_defaults)

    def _exact_key(self, bounds: Sequence[int], items: Sequence[Any]) -> tuple[Any, ...]:
        """A key that also says how the arrays overlap."""
        return self._key(bounds, *items), dispatch.overlaps(items)

    def _checked(self, bounds: tuple[int, ...], *items: Any) -> Any:
        """Checks everything, stages the arrays, runs, and remembers the call if it can."""
        state = self._state
        bound, special = self._bind(bounds, list(items))
        on_host = bound.backend is None and not scope.recording()
        backend = self._host_backend() if on_host else bound.backend or backend_for(state.device)
        entrance, runner = self._entrance(special, bound, backend), scope.runner(backend)
        staging = call.Staging(self._info, bound, backend)
        inputs = staging.stage(special.kernel, entrance.inputs(bounds, *items))
        reads, writes = staging.reads, staging.writes
        via = runner
        if scope.current.get() is None:
            via = backend.foreign.runner_for(reads, writes)
            runner = via.queue
        results, causes = via.using(reads, writes, entrance.program, (runner, *inputs))
        staging.write_back()
        if on_host:
            runner.queue.wait()
            self._remember_on_host(entrance, special.kernel, bound, bounds)
            defaults = state.compiled.program.struct_defaults
            return call.host_results(special.kernel, results, defaults)
        if bound.backend is not None and staging.in_place:
            self._remember(entrance, bound, bounds)
        return call.device_results(special.kernel, runner, reads, results, causes)

    def _table_key(self, bounds: Sequence[int], items: Sequence[Any]) -> tuple[Any, ...] | None:
        """The exact key, or None if calls with that key could need other checks."""
        for param, item in zip(self._info.params, items, strict=True):
            # The class of a dict or a record does not tell its type.
            if param.kind == "value" and not (param.type or isinstance(item, binding.TYPED)):
                return None
        try:
            hash(key := self._exact_key(bounds, items))
        except TypeError:  # a const argument holds a list
            return None
        return key

    def _remember(
        self, entrance: dispatch.Entrance, bound: binding.Bound, bounds: Sequence[int]
    ) -> None:
        if key := self._table_key(bounds, bound.items):
            if len(self._table) >= _MOST_LAYOUTS:
                self._table.clear()
            self._table[key] = entrance.run
            if not bound.repeats_a_view:
                self._table[self._key(bounds, *bound.items)] = entrance.enter

    def _remember_on_host(
        self,
        entrance: dispatch.Entrance,
        kernel: ir.Kernel,
        bound: binding.Bound,
        bounds: Sequence[int],
    ) -> None:
        if bound.repeats_a_view or not any(p.kind == "array" for p in self._info.params):
            return
        views = call.shared(self._info, self._host_backend(), bound.items)
        if views and (key := self._table_key(bounds, views)):
            if len(self._on_host) >= _MOST_LAYOUTS:
                self._on_host.clear()
            self._on_host[key] = entrance, kernel

    def _entrance(
        self, special: Specialisation, bound: binding.Bound, backend: Backend
    ) -> dispatch.Entrance:
        key = (special, backend, *map(type, bound.items), *bound.modules.guests)
        entrance = self._entrances.get(key)
        if entrance is None:
            if len(self._entrances) >= _MOST_LAYOUTS:
                self._entrances.clear()
            program = special.program(backend, self._state.sanitize)
            defaults = self._state.compiled.defaults
            entrance = self._entrances[key] = dispatch.Entrance(
                self._info, special.kernel, bound, backend, program, defaults, self._slow
            )
        return entrance

    def _dry(self, args: Sequence[Any], region: Any) -> tuple[Specialisation, DryRun]:
        bounds = () if region is None else regions.bounds(region)
        bound, special = self._bind(bounds, binding.adopt(self._info, args))
        backend = bound.backend or backend_for(self._state.device)
        special.require(backend.target)
        inputs = self._entrance(special, bound, backend).inputs(bounds, *bound.items)
        staged = call.Staging(self._info, bound, backend, dry=True).stage(special.kernel, inputs)
        return special, DryRun(backend, special.host, staged, lowers=True)

    def explain(self, /, *args: Any, region: Any = None, **named: Any) -> Report:
        """What this call would do, with `.launches` and `.temporary_bytes`. Nothing runs."""
        special, run = self._dry(binding.arrange(self._info, args, named), region)
        return run.report(special.plan)

    def dump(self, /, *args: Any, region: Any = None, **named: Any) -> str:
        """Generated source for this call. Nothing runs.

        With no `target=` it is what the device would compile, less the `#line` directives. For
        "opencl", "cuda", "ir" or "header" it assumes contiguous arrays, as `gk dump` does, and
        opens no device. If the kernel has a parameter named `target`, any other value is for that.
        """
        unfilled = [param.name for param in self._info.params[len(args) :]]
        target = named.get("target")
        if "target" in unfilled and not (isinstance(target, str) and target in _TARGETS):
            target = None
        else:
            named.pop("target", None)
        arranged = binding.arrange(self._info, args, named)
        if target is None:
            from ...codegen.c.lines import without_directives
            from ...codegen.c.wrap import wrapped

            launches = self._dry(arranged, region)[1].launches
            return wrapped(without_directives("\n".join(v.variant.source for v in launches)))
        if not isinstance(target, str) or target not in _TARGETS:
            raise ValueError(f"target is {target!r}, but it must be one of {', '.join(_TARGETS)}")
        from ...codegen.dump.listing import dump

        bounds = () if region is None else regions.bounds(region)
        _, special = self._bind(bounds, binding.adopt(self._info, arranged))
        return dump([special.kernel], target, self._state.compiled.program.options.math)

    def __repr__(self) -> str:
        return f"<gk kernel {self._info.name} of {self._state.compiled.program.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._state.module, self.__name__)


def entrance(kernel: Kernel, args: Sequence[Any]) -> dispatch.Entrance | None:
    """Checks a call by one of gk's own layers, and returns the code for all calls like it.

    Those have arguments of the same kinds and classes, and the same constants. Their caller must
    see to it that no written array overlaps another. It is None if an array needs staging.
    """
    bound, special = kernel._bind((), list(args))
    arrays = [item for item in bound.items if isinstance(item, Array)]
    if bound.backend is None or not all(a.layout.aligned and not a.dtype.names for a in arrays):
        return None
    return kernel._entrance(special, bound, bound.backend)


_builtins = cache(lambda: builtin_state(Path(__file__).with_name("builtin.gk")))
hooks.builtin_kernel = cache(lambda name: Kernel(_builtins(), name))


class _Text(str):
    """An annotation that shows without quotes."""

    def __repr__(self) -> str:
        return self


def _signature(info: KernelInfo, state: State) -> inspect.Signature:
    make = inspect.Parameter
    parameters = [
        make(
            param.name + "_" * keyword.iskeyword(param.name),
            make.POSITIONAL_OR_KEYWORD,
            default=binding.with_module(param.default, state) if param.has_default else make.empty,
            annotation=_Text(param.annotation),
        )
        for param in info.params
    ]
    return inspect.Signature(
        parameters, return_annotation=_Text(info.result.text) if info.result else None
    )
