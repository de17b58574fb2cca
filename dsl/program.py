"""A checked file, and its kernels for given argument types.

`_run_passes` lists the passes that lie between the checker and the back ends, in their order.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import ir, syntax
from .analysis.races import touches_own_element
from .checker import (
    calls,
    constants,
    declarations,
    kernels,
    promotion,
    reproducible,
    rules,
    sharing,
    structs,
)
from .checker.context import World
from .checker.modules import Loader
from .checker.refusals import MOST_ERRORS, Refusal, TooBig, suggestion
from .checker.values import Def, Entry, Generic, Uniform
from .errors import CompileError, Diagnostic
from .ir.verify import verify_pass
from .passes import binned_scatters, expand, lifetimes, preflight, sums, widths
from .signature import (
    Argument,
    ArrayArg,
    Derivative,
    KernelInfo,
    Options,
    StructInfo,
    UniformInfo,
    ValueArg,
)
from .span import Source, Span
from .syntax import source
from .types import Scalar, Struct, Type

_FRAMES = 20_000  # the recursion limit while the checker runs

_lock = threading.RLock()


def _compile_error(diagnostics: Iterable[Diagnostic]) -> CompileError:
    """One exception that lists each error once, in the order of the source."""
    unique: dict[tuple[Span, str], Diagnostic] = {}
    for diagnostic in diagnostics:
        unique.setdefault((diagnostic.span, diagnostic.message), diagnostic)
    files = list({span.source.name: None for span, _ in unique})
    ordered = sorted(unique.values(), key=lambda d: (files.index(d.span.source.name), d.span.line))
    return CompileError(ordered[:MOST_ERRORS])


@contextmanager
def elaborating(loader: Loader, span: Span) -> Iterator[None]:
    """Lets one thread at a time run the checker, and turns runaway nesting into an error.

    The checker is recursive, and the 100 levels of nesting that a program may have take more frames
    than Python allows by default. So the recursion limit is raised, and put back afterwards.
    """
    with _lock:
        limit = sys.getrecursionlimit()
        if limit < _FRAMES:
            sys.setrecursionlimit(_FRAMES)
        try:
            yield
        except TooBig as error:
            # Every caller of the oversized code would be as slow to fail, so checking stops here.
            raise _compile_error([*loader.errors, error.diagnostic]) from None
        except RecursionError:
            raise Refusal(Diagnostic(span, syntax.TOO_DEEP)) from None
        finally:
            if sys.getrecursionlimit() == _FRAMES:  # else another thread has set a limit of its own
                sys.setrecursionlimit(limit)


def _normalised(world: World, kernel: Def, args: tuple[Argument, ...]) -> tuple[Argument, ...]:
    """Gives each Python number its parameter's type, where the parameter has just one.

    Then `f(1)` and `f(1.0)` share one compiled kernel.
    """
    params = declarations.describe(world, kernel).params
    return tuple(
        ValueArg(param.type)
        if isinstance(arg, ValueArg)
        and isinstance(arg.type, type)
        and isinstance(param.type, Scalar)
        and promotion.level(arg.type) <= promotion.level(param.type)
        else arg
        for param, arg in zip(params, args, strict=True)
    )


def _run_passes(
    world: World,
    source: Def,
    kernel: ir.Kernel,
    types: Mapping[ir.Buffer, Type],
    twice: list[tuple[int, int]],
    steps: Sequence[Derivative] = (),
) -> ir.Kernel:
    """Turns what the checker emits into the IR that the interpreter and the code generator share.

    `types` has the element types that untyped arrays must get. `twice` has the positions of each
    pair of parameters that are given the same array. `steps` lead to a derivative of the kernel.
    """
    cx = world.context(source.module, source.node)
    strict = cx.options.math == "reproducible"

    def run(name: str, transform: Callable[..., ir.Kernel], *args: object) -> None:
        nonlocal kernel
        before, kernel = kernel, transform(kernel, *args)
        verify_pass(name, before.body, kernel)

    kernel = sums.widen_halves(kernel)  # the verifier cannot run until floats have their widths
    run("widths", widths.resolve, types)
    if steps:
        from .derivatives.kernels import derive  # few programs need these
        from .derivatives.products import with_models

        if len(steps) > 1:
            run("models", with_models)
        run("expand", expand.expand, None)
        run("updates", partial(sharing.settle, reproducible=strict))
        kernel = sums.widen_halves(derive(kernel, source.node, steps, rules.rules(cx)))
        verify_pass("derive", kernel.body, kernel)  # its copies may read unwritten elements
    run("expand", partial(reproducible.expanded, cx))
    run("lifetimes", lifetimes.extend)
    kernels.check_size(cx, kernel)
    for pair in twice:
        _check_same_array(source, kernel, pair)
    if strict:
        run("atomics", reproducible.without_atomics)
    if not steps:
        run("updates", partial(sharing.settle, reproducible=strict))
    if strict:
        run("bins", binned_scatters.bin_scatters, reproducible.library(cx, "_binned.gk"))
    run("preflight", preflight.hoist_checks)
    return kernel


def _check_same_array(source: Def, kernel: ir.Kernel, pair: tuple[int, int]) -> None:
    """Raises a ValueError unless one array can safely be passed for both parameters."""
    params = [param.name for param in source.node.params if not param.const]
    first, second = (source.node.params[k].name for k in pair)
    buffer = kernel.params[params.index(first)]
    assert isinstance(buffer, ir.Buffer)
    if not touches_own_element(kernel, buffer):
        raise ValueError(
            f"`{first}` and `{second}` of `{source.name}` are the same array, but an "
            "iteration touches elements other than its own; pass a copy as one of them"
        )


class Program:
    """A checked file. The constructor raises a CompileError with every error that it finds.

    `checked` says that the text has passed the check before, as the text in a pickle has. Each
    kernel is then checked only when it is called, so the others still work if this release refuses
    one.
    """

    def __init__(self, text: Source, loader: Loader, checked: bool = False) -> None:
        self.name, self.text, self.options = text.name, text.text, loader.options
        self.path = text.path
        self.kernels: dict[str, KernelInfo] = {}
        self.structs: dict[str, StructInfo] = {}
        self.constants: dict[str, object] = {}
        self.uniforms: dict[str, UniformInfo] = {}
        self.all_uniforms: dict[str, UniformInfo] = {}
        self._specialised: dict[tuple[Def, tuple[Argument, ...], int | None], ir.Kernel] = {}
        # `annotations` and `guests` also use `loader`, `world` and `main`.
        self.loader, self.world = loader, loader.world
        with _lock:
            self.main = loader.add(text)
            self._check(checked)
        self.doc = self.main.doc
        self.files = loader.files
        self.defs = tuple(
            name
            for name, entry in self.main.names.items()
            if isinstance(entry.node, syntax.Definition) and not entry.node.kernel
        )

    @classmethod
    def load(
        cls, path: str | Path, options: Options, library: Path, cache_dir: Path | None
    ) -> Program:
        loader = Loader(options, library, cache_dir, Path(path).parent, None)
        return cls(source.read(Path(path), str(path)), loader)

    @classmethod
    def from_text(
        cls,
        text: str,
        name: str,
        options: Options,
        library: Path,
        cache_dir: Path | None,
        *,
        folder: Path | None = None,
        files: Mapping[str, str] | None = None,
        path: str = "",
        checked: bool = False,
    ) -> Program:
        loader = Loader(options, library, cache_dir, folder, files)
        return cls(source.from_text(text, name, path), loader, checked)

    def _check(self, checked: bool) -> None:
        loader, names = self.loader, self.main.names
        declared = [n for n, entry in names.items() if isinstance(entry.node, syntax.Constant)]
        for name, value in self.options.constants.items():
            if name not in declared:
                help = suggestion(str(name), declared)
                message = f"{self.name} has no constant `{name}`"
                raise ValueError(f"{message}; {help}" if help else message)
            loader.overrides[names[name]] = value

        @contextmanager
        def reporting(span: Span) -> Iterator[None]:
            try:
                with elaborating(loader, span):
                    yield
            except Refusal as refusal:
                loader.errors += refusal.diagnostics

        modules = list(loader.modules.values())
        for module in modules:
            if not module.in_library:
                with reporting(Span(module.source, 1, 1, 1, 1)):
                    loader.errors += declarations.find_recursion(module)
        for module in modules:
            for entry in module.names.values():
                # The library has its own tests, and is checked here only as far as it is used.
                wanted = not (module.in_library or checked)
                wanted = wanted or isinstance(entry.written, syntax.Uniform)
                if wanted and entry.module is module and len(loader.errors) < MOST_ERRORS:
                    with reporting(entry.node.span):
                        self._check_entry(entry)
        for name, entry in names.items() if checked or not loader.errors else ():
            with reporting(entry.node.span):
                self._publish(name, entry)
        if loader.errors and not checked:
            raise _compile_error(loader.errors)

    def _check_entry(self, entry: Entry) -> None:
        value = entry.value
        if isinstance(entry.node, syntax.Uniform) and isinstance(value, Uniform):
            self.all_uniforms[value.key] = UniformInfo(value.key, value.name, value.default)
        elif isinstance(entry.node, syntax.Struct) and isinstance(value, Generic):
            declarations.check_generic_struct(self.world, value)
        elif (
            isinstance(entry.node, syntax.Definition)
            and isinstance(value, Def)
            and not value.recursive
        ):
            info = declarations.check_definition(self.world, value)
            if value.node.kernel and not calls.is_generic(value):
                self._kernel(value, declarations.plain_arguments(info), None)

    def _publish(self, name: str, entry: Entry) -> None:
        node, value = entry.node, entry.value
        if isinstance(node, syntax.Definition) and node.kernel:
            self.kernels[name] = declarations.describe(self.world, entry.definition)
        elif isinstance(node, syntax.Struct):
            type = value if isinstance(value, Struct) else None
            defaults = self.world.structs[type].defaults if type else {}
            self.structs[name] = StructInfo(node.name, node.doc, type, node.type_params, defaults)
        elif isinstance(node, syntax.Constant):
            self.constants[name] = constants.to_python(
                self.world.context(entry.module, node), value
            )
        elif isinstance(value, Uniform):
            self.uniforms[name] = self.all_uniforms[value.key]

    def describe(self, name: str) -> KernelInfo:
        """The parameters of a helper in `defs`. `specialise` accepts those as well as kernels."""
        entry = self.main.names[name]
        with elaborating(self.loader, entry.node.span):
            return declarations.describe(self.world, entry.definition)

    def struct_type(self, name: str, type_args: Sequence[Type] = ()) -> Struct:
        entry = self.main.names[name]
        if isinstance(entry.value, Struct) and not type_args:
            return entry.value
        if not isinstance(entry.value, Generic):
            raise TypeError(f"`{name}` is not a generic struct")
        try:
            with elaborating(self.loader, entry.node.span):
                return structs.instance(
                    self.world.context(entry.module, entry.node), entry.value, type_args
                )
        except Refusal as refusal:
            raise TypeError(refusal.diagnostics[0].message) from None

    def struct_defaults(self, type: Struct) -> Mapping[str, ir.Const]:
        """The defaults of a struct's fields, also for an instance of a generic one."""
        declared = self.world.structs.get(type)
        return declared.defaults if declared else {}

    def sample_arguments(
        self, name: str, types: Mapping[str, Type], consts: Mapping[str, object]
    ) -> tuple[Argument, ...]:
        """Makes up arguments for `specialise`, for a tool that has no real call."""
        kernel = self.main.names[name].definition
        try:
            with elaborating(self.loader, kernel.node.span):
                return declarations.sample_arguments(self.world, kernel, types, consts)
        except Refusal as refusal:
            raise _compile_error(refusal.diagnostics) from None

    def specialise(
        self, name: str, args: tuple[Argument, ...], *, region_rank: int | None = None
    ) -> ir.Kernel:
        """A kernel's IR for these argument types, after all the passes. It is cached."""
        kernel = self.main.names[name].definition
        steps = tuple(arg for arg in args if isinstance(arg, Derivative))
        try:
            with elaborating(self.loader, kernel.node.span):
                args = _normalised(self.world, kernel, args[: len(args) - len(steps)])
                if steps:
                    return self._derivative(kernel, args, steps)
                return self._kernel(kernel, args, region_rank)
        except Refusal as refusal:
            raise refusal.python or _compile_error(refusal.diagnostics) from None

    def _derivative(
        self, kernel: Def, args: tuple[Argument, ...], steps: tuple[Derivative, ...]
    ) -> ir.Kernel:
        key = kernel, (*args, *steps), None
        if key not in self._specialised:
            own = self._kernel(kernel, args, None)  # its errors come first
            checked, types = kernels.elaborate(self.world, kernel, args, None)
            made = _run_passes(self.world, kernel, checked, types, [], steps)
            # The sanitizer watches the user's code, and not the copies that are kept of its arrays.
            params = (*own.params, *made.params[len(own.params) :])
            watched = replace(own.as_written or own, params=params)
            self._specialised[key] = replace(made, as_written=watched)
        return self._specialised[key]

    def _kernel(
        self, kernel: Def, args: tuple[Argument, ...], region_rank: int | None
    ) -> ir.Kernel:
        key = kernel, args, region_rank
        if key in self._specialised:
            return self._specialised[key]
        same_as = (arg.same_as if isinstance(arg, ArrayArg) else None for arg in args)
        twice = [(first, second) for second, first in enumerate(same_as) if first is not None]
        if twice:  # the kernel's own errors come first, so check it with distinct arrays too
            distinct = (replace(a, same_as=None) if isinstance(a, ArrayArg) else a for a in args)
            self._kernel(kernel, tuple(distinct), region_rank)
        checked, types = kernels.elaborate(self.world, kernel, args, region_rank)
        self._specialised[key] = _run_passes(self.world, kernel, checked, types, twice)
        return self._specialised[key]
