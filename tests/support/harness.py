"""The devices under test, exact comparison, and test programs that state their own results.

A test program is a `.gk` file under `programs/` with these comments:

    #! precision="double"       Options of `gk.load`. Every case runs once for each such line.
    #: x = np.arange(4.0)       Python that runs before each case.
    #> twice(x) == 2 * x        A case, in Python. Adjacent lines make one case.
    y = z  # error: z & help    A compile error on this line, with each of these texts in it.

In a case, a statement `a == b` compares bit for bit, and any other comparison must be true. A case
can use the program's kernels and structs by name, the whole module as `m`, and also `np`, `gk`,
`device`, `options`, `rng`, the scalar types (`f32`, `real`), `inf`, `nan`, and:

    a == near(b, rtol, atol)    A comparison with a tolerance.
    raises(Error, *texts)       A context manager; each text must be in the message.
    line("text")                "FILE:N" for the first line of code that holds the text.
    up(x)                       A copy of `x` on the device.
    printed()                   The lines that kernels have printed.
    k.explain(...).launches     The launches that a call of kernel `k` would make.
"""

import ast
import contextlib
import ctypes
import fnmatch
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import gk
import numpy as np
import pytest
from gk.runtime.cache.programs import CachedProgram
from gk.runtime.module import build

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "programs"

# So low that small inputs overflow a group, a grid, 32-bit indices and the space for arguments.
SMALL_LIMITS = {
    "group_limit": 32,
    "grid_limit": (3, 2, 2),
    "index_limit": 64,
    "argument_limit": 400,
    "shared_limit": 1024,
    "extra_shared": 0,
    "tuned_from": 0,
}

DTYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"{kind}{n}").type for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}").type for n in (2, 4, 8)},
    **{f"c{8 * n}": np.dtype(f"c{n}").type for n in (8, 16)},
}


# Devices


@functools.cache
def real_devices():
    """Each OpenCL and CUDA device, by the name that it has in test ids."""
    found = {}
    for backend in ("opencl", "cuda"):
        for k, device in enumerate(d for d in gk.devices() if d.backend == backend):
            found[f"{backend}{k}-{'gpu' if device.is_gpu else 'cpu'}"] = device
    return found


@functools.cache
def devices():
    """The interpreter, the real devices, and for each CPU a twin that runs the GPU schedule.

    A twin is a second `gk.Device` on the same hardware, whose `Target` has other values.
    """
    found = {"reference": gk.device("reference")}
    for name, device in real_devices().items():
        found[name] = device
        if not device.is_gpu:
            found[name.replace("-cpu", "-twin")] = device._with_target(schedule="gpu", tuned_from=0)
    return found


def default_cpu():
    """The device that gk picks where there is no GPU, or None if there is no CPU driver."""
    return next((device for device in real_devices().values() if not device.is_gpu), None)


def is_thinned(device):
    """Whether the device runs only a share of the tests: a CPU driver that is not the default.

    In practice that is PoCL beside Intel's driver, which compiles five times as fast.
    """
    return device.backend == "opencl" and not device.is_gpu and str(device) != str(default_cpu())


def unthinned_devices():
    """The selected names of `devices`, without the interpreter or thinned ones if others remain."""
    names = selected(devices())
    kept = [name for name in names if name != "reference" and not is_thinned(devices()[name])]
    return kept or names[-2:]


@functools.cache
def small_devices():
    """Twins with `SMALL_LIMITS`: of each GPU, and of the default CPU under each schedule."""
    found = {}
    if cpu := default_cpu():
        found["small-cpu"] = cpu._with_target(schedule="cpu", **SMALL_LIMITS)
        found["small-twin"] = cpu._with_target(schedule="gpu", **SMALL_LIMITS)
    for name, device in real_devices().items():
        if device.is_gpu:
            found[f"small-{name}"] = device._with_target(**SMALL_LIMITS)
    return found


@functools.cache
def all_devices():
    """`devices` and `small_devices`, so chosen that small inputs reach all generated code.

    gk generates plain code for a launch with less work than `tuned_from`, and tuned code for a
    larger one. Here each schedule has a device that runs plain code and one that runs tuned code.
    """
    found = devices() | small_devices()
    for name, device in real_devices().items():
        if device.is_gpu:
            found[f"tuned-{name}"] = device._with_target(tuned_from=0)
        elif device is default_cpu():  # "small-twin" already runs the GPU schedule's tuned code
            found[name.replace("-cpu", "-twin")] = device._with_target(schedule="gpu")
    return found


@functools.cache
def tuned_devices():
    """Each real device under each of its schedules, with tuned code at every size."""
    found = {name: device for name, device in devices().items() if name.endswith("-twin")}
    for name, device in real_devices().items():
        found[f"tuned-{name}"] = device._with_target(tuned_from=0)
    return found


def cuda_devices():
    return {name: d for name, d in real_devices().items() if d.backend == "cuda"}


DEVICE_SETS = {
    "device": devices,
    "real_device": real_devices,
    "small_device": small_devices,
    "any_device": all_devices,
    "tuned_device": tuned_devices,
    "cuda_device": cuda_devices,
}


def selected(names):
    """The names that `GK_TEST_DEVICES` picks."""
    wanted = [p.strip() for p in os.environ.get("GK_TEST_DEVICES", "").split(",") if p.strip()]
    return [
        name
        for name in names
        if not wanted or any(p in name or fnmatch.fnmatch(name, p) for p in wanted)
    ]


@functools.cache
def compile_cuda(source, math="ieee"):
    """Asserts that NVRTC compiles the source for an H100. No GPU is needed."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from gk.runtime.drivers import nvrtc

    assert nvrtc.compile_cuda(source, math, 90)


@functools.cache
def _checked(source):
    return gk.compile(source)._Module__state.compiled.program


def new_module(source, device):
    """As `gk.compile`, but it checks a source only once. No module sees another's variants."""
    return build(lambda options: _checked(source), device)


# Comparing


@dataclass
class near:
    """An expected value with a tolerance."""

    value: object
    rtol: float = 1e-6
    atol: float = 0.0


def assert_same(got, want, where="value"):
    """Asserts that the shapes and the bits are the same, except that all NaNs count as equal.

    If `want` is a NumPy value, the dtypes must match too. A Python number or list is converted to
    the dtype of `got`. Give a dict for a struct's fields, and a tuple for several results.
    """
    __tracebackhide__ = True
    if isinstance(want, tuple):
        assert isinstance(got, tuple) and len(got) == len(want), f"{where}: {got!r} != {want!r}"
        for k, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, f"{where}[{k}]")
        return
    if want is None or isinstance(want, str | type | np.dtype):
        assert got == want, f"{where}: {got!r} != {want!r}"
        return
    if isinstance(got, gk.Array):
        got = np.asarray(got)
    if isinstance(want, dict):
        for name, value in want.items():
            field = got[name] if isinstance(got, np.ndarray | np.void) else getattr(got, name)
            assert_same(field, value, f"{where}.{name}")
        return
    got = np.asarray(got)
    if isinstance(want, near):
        assert got.shape == np.shape(want.value), f"{where}: the shape is {got.shape}"
        np.testing.assert_allclose(got, want.value, want.rtol, want.atol, err_msg=where)
        return
    if isinstance(want, np.ndarray | np.generic | gk.Array):
        want = np.asarray(want)
        if want.dtype.names:
            assert_same(got, {name: want[name] for name in want.dtype.names}, where)
            return
        assert got.dtype == want.dtype, f"{where}: the dtype is {got.dtype}, not {want.dtype}"
    else:
        stated, want = want, np.array(want, got.dtype)
        if got.dtype.kind in "biu":
            assert want.tolist() == stated, f"{where}: {got.dtype} cannot hold {stated}"
    assert got.shape == want.shape, f"{where}: the shape is {got.shape}, not {want.shape}"
    wrong = _differences(got, want)
    if wrong.any():
        places = [tuple(k.tolist()) for k in np.argwhere(wrong)[:8]]
        shown = "".join(f"\n  at {k}: {got[k]!r}, not {want[k]!r}" for k in places)
        raise AssertionError(f"{where}: {wrong.sum()} of {wrong.size} differ{shown}")


def _differences(a, b):
    if a.dtype.kind == "c":
        return _differences(a.real, b.real) | _differences(a.imag, b.imag)
    if a.dtype.kind == "f":
        same = (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        return np.asarray(~same)
    if a.dtype.kind == "b":  # a byte other than 0 or 1 would compare as True
        return np.asarray(a.view(np.uint8) != b.view(np.uint8))
    return np.asarray(a != b)


@contextlib.contextmanager
def raises(kind, *texts):
    """Like `pytest.raises`, and the message must contain each of the texts."""
    __tracebackhide__ = True
    with pytest.raises(kind) as caught:
        yield caught
    for text in texts:
        assert text in str(caught.value), f"{text!r} is not in the message:\n{caught.value}"


def sum_in_order(x, op=np.add, identity=-0.0):
    """A commutative reduction of `x` in the order that `gk.dsl.ir.order` defines."""
    from gk.dsl.ir.order import BLOCK, LANES, STEPS

    x = np.ravel(x)
    padded = np.full(max(1, -(-x.size // BLOCK)) * BLOCK, identity, x.dtype)
    padded[: x.size] = x
    runs = functools.reduce(op, padded.reshape(-1, STEPS, LANES).swapaxes(0, 1)).ravel()
    while runs.size > 1:
        if runs.size % 2:
            runs = np.append(runs, x.dtype.type(identity))
        runs = op(runs[::2], runs[1::2])
    return runs[0]


# Test programs


class _Comparisons(ast.NodeTransformer):
    """Turns each bare comparison in a case into an assertion."""

    def visit_Expr(self, node):
        test = node.value
        if not isinstance(test, ast.Compare):
            return node
        text = ast.Constant(ast.unparse(test.left))
        if len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq):
            name = ast.Name("assert_same", ast.Load())
            check = ast.Expr(ast.Call(name, [test.left, test.comparators[0], text], []))
        else:
            check = ast.Assert(test, ast.Constant(ast.unparse(test)))
        return ast.fix_missing_locations(ast.copy_location(check, node))


class Program:
    """The options, cases and expected errors that a test program states in its comments."""

    def __init__(self, path):
        self.path = path
        self.name = path.relative_to(PROGRAMS).with_suffix("").as_posix()
        self.lines = path.read_text(encoding="utf-8").split("\n")
        self.option_sets = list(self._marked("#! ").values()) or [""]
        self._checked = {}  # by option set
        self.setup = self._marked("#: ")
        self.cases = {}  # by first line
        for number, text in self._marked("#> ").items():
            if not self.lines[number - 2].startswith("#> "):
                case = self.cases[number] = {}
            case[number] = text
        self.errors = {
            number: [text.strip() for text in found[1].split(" & ")]
            for number, line in enumerate(self.lines, 1)
            if (found := re.search(r"# error:(.*)", line))
        }

    def _marked(self, mark):
        numbered = enumerate(self.lines, 1)
        return {n: line.removeprefix(mark) for n, line in numbered if line.startswith(mark)}

    def line(self, text):
        numbered = enumerate(self.lines, 1)
        number = next(n for n, line in numbered if text in line and not line.startswith("#"))
        return f"{self.path.name}:{number}"

    def _check(self, written, options):
        """Checks the program once for all its cases and devices.

        Each case still gets a new module. In a shared one, a general variant compiled for an
        earlier case could serve a later case, whose own variant would then go untested.
        """
        if written not in self._checked:
            checked = CachedProgram.load(self.path, options)
            self._checked[written] = checked
        return self._checked[written]

    def run(self, case, written, device, *, capture=None, wrap=None):
        """Runs the case that starts at line `case`, with the options `written` on a `#!` line.

        The case sees `wrap(kernel, options)` in place of each kernel.
        """
        options = eval(f"dict({written})", {"np": np})
        module = build(functools.partial(self._check, written), device, **options)

        def printed():
            device.synchronize()
            ctypes.CDLL(None).fflush(None)
            return capture.readouterr().out.splitlines()

        names = {
            **DTYPES,
            "real": np.float64 if options.get("precision") == "double" else np.float32,
            "np": np,
            "gk": gk,
            "__file__": str(self.path),
            "inf": np.inf,
            "nan": np.nan,
            "rng": np.random.default_rng(case),
            "m": module,
            "device": device,
            "options": options,
            "assert_same": assert_same,
            "sum_in_order": sum_in_order,
            "near": near,
            "raises": raises,
            "line": self.line,
            "up": lambda x: gk.asarray(x, device=device),
            "printed": printed,
        }
        declared = re.findall(r"^(kernel|struct) (\w+)", "\n".join(self.lines), re.MULTILINE)
        for kind, name in declared:
            value = getattr(module, name)
            names[name] = wrap(value, options) if wrap and kind == "kernel" else value
        with np.errstate(all="ignore"):
            for lines in (self.setup, self.cases[case]):
                # Each line keeps its number, so a traceback shows the comment that failed.
                text = "\n".join(lines.get(n, "") for n in range(1, len(self.lines) + 1))
                tree = _Comparisons().visit(ast.parse(text, str(self.path)))
                exec(compile(tree, str(self.path), "exec"), names)


def programs():
    """Every test program. A file whose name starts with `_` is only there to be imported."""
    return [Program(path) for path in sorted(PROGRAMS.rglob("[!_]*.gk"))]
