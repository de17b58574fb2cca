"""A kernel as a Python callable."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...dsl import ir
from ...dsl.signature import KernelInfo
from ...dsl.types import Type
from .. import regions, values
from ..core import scope
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import NO_CAUSES, blame
from ..device import backend_for
from ..launch.explain import DryRun, Report
from . import binding, call, dispatch
from .compiled import Specialisation

if TYPE_CHECKING:
    from ..module import State

_MOST_LAYOUTS = 2048
_TARGETS = ("opencl", "cuda", "ir", "header")


class Kernel:
    """A module's kernel. Call it with its arguments, and optionally `region=`."""

    def __new__(cls, state: State, name: str) -> Kernel:
        # A class of its own, since Python looks for `__call__` there.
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
        self._entrances: dict[object, Callable[..., Any]] = {}

    def __call__(self, /, *args: Any, region: Any = None, **named: Any) -> Any:
        # Only the first call comes here, so that loading a file writes no code for unused kernels.
        front, self._key = dispatch.front(self._info, self._table, self._slow)
        type(self).__call__ = staticmethod(front)  # type: ignore[method-assign]
        return front(*args, region=region, **named)

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self._info)

    def _converter(self, position: int, type: Type) -> dispatch.Converter:
        what = binding.describe(self._info, self._info.params[position])
        return partial(values.convert, type, what=what, defaults=self._state.compiled.defaults)

    def _bind(
        self, bounds: Sequence[int], items: list[Any]
    ) -> tuple[binding.Bound, Specialisation]:
        compiled = self._state.compiled
        bound = binding.Binder(self._state, self.__name__, self._info, items).bind()
        rank = len(bounds) // 3 or None
        return bound, compiled.specialise(self.__name__, bound.arguments, rank, bound.on_device)

    def _inputs(
        self, kernel: ir.Kernel, bound: binding.Bound, staging: call.Staging, bounds: Sequence[int]
    ) -> list[Any]:
        """What the host program takes. Scalars come first, as they may be refused."""
        params = self._info.params
        runtime = (k for k, param in enumerate(params) if param.kind != "const")
        types = {k: param.type for k, param in zip(runtime, kernel.params, strict=True)}
        scalars = {
            k: self._converter(k, type)(bound.items[k])
            for k, type in types.items()
            if params[k].kind == "value" and not isinstance(bound.items[k], Array)
        }
        owners = (bound.modules.owner(key) for key, _ in kernel.uniforms)
        uniforms = (state.uniforms[key] for state, key in owners)
        return [
            *(scalars[k] if k in scalars else staging.array(k, type) for k, type in types.items()),
            *(bytes(value) if isinstance(value, bytearray) else value for value in uniforms),
            *bounds,
        ]

    def _backend(self, bound: binding.Bound) -> Backend:
        return bound.backend or backend_for(self._state.device)

    def _slow(self, bounds: tuple[int, ...], *args: Any) -> Any:
        """A call that the table's own lookup did not settle."""
        items = binding.adopt(self._info, args)
        if scope.unobserved():
            try:
                enter = self._table[self._exact_key(bounds, items)]
            except (KeyError, AttributeError, TypeError):
                pass
            else:
                return enter(bounds, *items)
        return self._checked(bounds, items)

    def _exact_key(self, bounds: Sequence[int], items: Sequence[Any]) -> tuple[Any, ...]:
        """A key that also says how the arrays overlap."""
        return self._key(bounds, *items), dispatch.overlaps(items)

    def _checked(self, bounds: tuple[int, ...], items: list[Any]) -> Any:
        state = self._state
        bound, special = self._bind(bounds, items)
        kernel = special.kernel
        recording = scope.recording()
        if state.sanitize and bound.backend is None and not recording:
            backend = backend_for("reference")
        else:
            backend = self._backend(bound)
        program = special.program(backend, state.sanitize)
        runner = scope.runner(backend)
        staging = call.Staging(self._info, bound, backend)
        inputs = self._inputs(kernel, bound, staging, bounds)
        queue = scope.plain(backend)
        reports = queue.reports
        results = runner.using(staging.reads, staging.writes, partial(program, runner, *inputs))
        causes = NO_CAUSES
        if not recording:
            own = NO_CAUSES if queue.reports == reports else queue.own_causes()
            causes = blame(staging.reads, staging.writes, own)
        staging.write_back()
        if bound.backend is None and not recording:
            queue.wait()
            return call.host_results(kernel, results, state.compiled.program.struct_defaults)
        if bound.backend is not None and staging.in_place:
            self._remember(special, bound, bounds)
        return call.device_results(kernel, runner, queue, results, staging.reads, causes)

    def _remember(
        self, special: Specialisation, bound: binding.Bound, bounds: Sequence[int]
    ) -> None:
        items = bound.items
        for param, item in zip(self._info.params, items, strict=True):
            # The class of a dict or a record does not tell its type.
            if param.kind == "value" and not (param.type or isinstance(item, binding.TYPED)):
                return
        key = self._exact_key(bounds, items)
        try:
            hash(key)
        except TypeError:  # a const has a list inside it
            return
        if len(self._table) >= _MOST_LAYOUTS:
            self._table.clear()
            self._entrances.clear()
        self._table[key] = self._entrance(special, bound, None)
        if not any(getattr(argument, "same_as", None) is not None for argument in bound.arguments):
            self._table[self._key(bounds, *items)] = self._entrance(special, bound, self._slow)

    def _entrance(
        self, special: Specialisation, bound: binding.Bound, slow: Callable[..., Any] | None
    ) -> Callable[..., Any]:
        key = (special, bound.backend, slow is None, *map(type, bound.items), *bound.modules.guests)
        if key not in self._entrances:
            backend = self._backend(bound)
            self._entrances[key] = dispatch.entrance(
                self._info,
                special.kernel,
                bound.items,
                backend,
                program=special.program(backend, self._state.sanitize),
                converter=self._converter,
                modules=bound.modules,
                finish=partial(call.device_results, special.kernel),
                slow=slow,
            )
        return self._entrances[key]

    def _dry(self, args: Sequence[Any], region: Any) -> tuple[Specialisation, DryRun]:
        bounds = () if region is None else regions.bounds(region)
        bound, special = self._bind(bounds, binding.adopt(self._info, args))
        backend = self._backend(bound)
        special.require(backend.target)
        staging = call.Staging(self._info, bound, backend, dry=True)
        inputs = self._inputs(special.kernel, bound, staging, bounds)
        return special, DryRun(backend, backend.target, special.host, inputs)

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


class _Text(str):
    """An annotation that shows without quotes."""

    def __repr__(self) -> str:
        return self


def _signature(info: KernelInfo) -> inspect.Signature:
    make = inspect.Parameter
    parameters = [
        make(
            param.name + "_" * keyword.iskeyword(param.name),
            make.POSITIONAL_OR_KEYWORD,
            default=param.default if param.has_default else make.empty,
            annotation=_Text(param.annotation),
        )
        for param in info.params
    ]
    return inspect.Signature(
        parameters, return_annotation=_Text(info.result) if info.result else None
    )
