"""The `gk` command, as a user types it."""

import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gk
import harness
import numpy as np
import pytest
from gk.cli import main
from harness import assert_same

TOOLS = """
const BIAS = 1
uniform gain: f32 = 1

struct Pair[T]:
    a: T
    b: T

struct Stats:
    first: f32
    flags: bool[2]

def negate(x: f32) -> f32:
    return -x

kernel shift[T](x: mut T[...], by: T):
    x += by + BIAS

kernel apply(x: f32[n], f: const) -> (f32[n], Stats, int):
    return f(x) * gain, Stats(x[0], [True, False]), n

kernel swap[T](p: mut Pair[T][n]):
    for i in parallel(n):
        p[i] = Pair(p[i].b, p[i].a)

kernel spread(at: i32[n], out: mut i32[k]):
    for i in parallel(n):
        out[at[i]] = i

kernel doubled(x: f32[n]) -> f32[n]:
    return 2 * x
"""
BAD = """kernel f(x: mut f32[n]):
    x[0.5] = 1

kernel g(speed: f32) -> f32:
    return sped
"""
PARAMS = """p='{"alpha": 1, "dt": 0.2, "dx": 1}'"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(harness.ROOT / "examples" / "heat.gk", tmp_path)
    Path("tools.gk").write_text(TOOLS)
    Path("bad.gk").write_text(BAD)
    np.save("plate.npy", np.random.default_rng(0).random((9, 12), np.float32))
    np.save("x.npy", np.float32([0.1, 2, 3]))

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return run


def fails(result, *texts):
    assert (result.status, result.out) == (1, "")
    assert all(text in result.err for text in texts), result.err
    assert not Path("out").exists()


def in_subprocess(*args, before="", **options):
    script = f"import runpy, sys\n{before}\nrunpy.run_module('gk', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", script, *args], text=True, timeout=120, **options)


NO_DRIVERS = "sys.modules.update(pyopencl=None, cupy=None, cuda=None)"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "frobnicate",
        "dump",
        "dump heat.gk --target metal",
        "dump heat.gk -D TILE",
        "check",
        "run heat.gk",
        "run heat.gk step plate.npy",
        "run heat.gk step --precision half",
        "cache",
        "devices all",
    ],
)
def test_wrong_usage(command, line):
    status, out, err = command(line)
    assert (status, out) == (2, "") and "usage: gk" in err


def test_help_lists_the_commands(command):
    status, out, _ = command("--help")
    assert status == 0
    for name in ("run", "check", "dump", "devices", "cache", "lsp"):
        assert f"\n  {name} " in out and f"usage: gk {name}" in command(f"{name} --help").out


# gk run


def test_run_steps_the_heat_kernel(command, device):
    before = Path("plate.npy").read_bytes()
    line = f"run heat.gk step u=plate.npy --device {device} v=plate.npy {PARAMS} --out a/b"
    status, out, err = command(line)
    assert (status, err) == (0, "")
    u = np.load("plate.npy")
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    d = np.float32(0.2) * (around - 4 * u[1:-1, 1:-1])
    u[1:-1, 1:-1] += d
    assert_same(np.load("a/b/v.npy"), u)
    assert out.splitlines() == [str(abs(d).max()), f"Wrote {Path('a/b/v.npy')}"]
    assert os.listdir("a/b") == ["v.npy"] and Path("plate.npy").read_bytes() == before


def test_run_gives_results_of_every_kind(command):
    status, out, _ = command("run tools.gk apply x=x.npy f=negate gain=2")
    assert status == 0
    assert out.splitlines()[:2] == ['{"first": 0.1, "flags": [true, false]}', "3"]
    assert_same(np.load("out/result-0.npy"), np.float32([-0.2, -4, -6]))
    assert command("run tools.gk doubled x=[1,2.5]").status == 0
    assert_same(np.load("out/result.npy"), np.float32([2, 5]))


def test_run_reads_a_result_with_comments(command):
    Path("two.gk").write_text("kernel f() -> (\n    int,  # one\n    int,\n):\n    return 1, 2")
    assert command("run two.gk f --device reference") == (0, "1\n2\n", "")


def test_run_takes_constants_and_any_layout(command):
    x = np.arange(6, dtype=">i2").reshape(2, 3).T
    np.save("big.npy", x)
    assert command("run tools.gk shift x=big.npy by=-0x10 -D BIAS=100").status == 0
    assert np.load("out/x.npy").tolist() == (x + 84).tolist()


@pytest.mark.parametrize("way", ["same", "symlink", "hardlink", "detour", "result"])
def test_run_never_overwrites_an_input(command, way):
    os.mkdir("links")
    line = "run tools.gk shift x=x.npy by=1 --out " + {"same": ".", "detour": "new/.."}.get(
        way, "links"
    )
    if way == "symlink":
        os.symlink("../x.npy", "links/x.npy")
    elif way == "hardlink":
        os.link("x.npy", "links/x.npy")
    elif way == "result":
        shutil.copy("x.npy", "links/result.npy")
        line = "run tools.gk doubled x=links/result.npy --out links"
    before = {path: path.read_bytes() for path in Path().rglob("*.npy")}
    fails(command(line), "overwritten")
    assert {path: path.read_bytes() for path in Path().rglob("*.npy")} == before


@pytest.mark.parametrize(
    ("line", "texts"),
    [
        ("nothing.gk step", ["nothing.gk"]),
        ("bad.gk f x=x.npy", ["bad.gk:2:7: error"]),
        ("heat.gk stop", ["stop", "step, step_arrays"]),
        ("heat.gk step u=plate.npy", ["v, p"]),
        ("tools.gk doubled x=x.npy y=1", ["y", "doubled(x: f32[n])"]),
        ("tools.gk doubled x=x.npy x=x.npy", ["twice"]),
        ("tools.gk doubled x=none.npy", ["none.npy", "No such file"]),
        ("tools.gk doubled x=3", ["x", ".npy"]),
        ("tools.gk doubled x=data.csv", ["x", ".npy"]),
        ("tools.gk doubled x=[1,[2]]", ["x[1]"]),
        ("tools.gk doubled x=plate.npy", ["x"]),
        ("tools.gk doubled x=x.npy --device abacus", ["abacus"]),
        ("tools.gk doubled x=x.npy -D BAIS=2", ["BAIS"]),
        ("tools.gk shift x=x.npy by=1 --out x.npy/more", ["folder"]),
        ("tools.gk apply x=x.npy f=exec(1)", ["exec(1)"]),
        ("tools.gk apply x=x.npy f=negate gain=[1]", ["gain"]),
        ("tools.gk spread at=[0.5] out=[0]", ["at[0]", "i32"]),
        ("tools.gk spread at=[0,7] out=[0,0]", ["tools.gk:", "out", "7"]),
        ("tools.gk spread at=[1,1] out=[0,0] --sanitize", ["race"]),
        ("heat.gk step u=plate.npy v=plate.npy p={alpha:1}", ["p", "JSON"]),
        ("heat.gk step u=plate.npy v=plate.npy p='{\"alpha\":1}'", ["dt"]),
        (f"heat.gk step u=plate.npy v=[[1]] {PARAMS}", ["u", "v"]),
        (f"heat.gk step u=plate.npy v=plate.npy {PARAMS} --precision double", ["n single"]),
    ],
)
def test_run_with_bad_input_writes_nothing(command, line, texts):
    fails(command(f"run {line}"), *texts)


def test_run_with_damaged_files(command):
    good = Path("x.npy").read_bytes()
    np.savez("archive.npz", x=np.ones(3))
    for data, text in [
        (b"", "not a .npy file"),
        (b"1,2,3\n", "not a .npy file"),
        (Path("archive.npz").read_bytes(), "not a .npy file"),
        (good[:7], "damaged"),
        (good[:40], "damaged"),
        (good[:-1], "damaged"),
        (good.replace(b"NUMPY\x01", b"NUMPY\x09"), "damaged"),
        (good.replace(b"'<f4'", b"'<q9'"), "damaged"),
        (good.replace(b"(3,)", b"((3,"), "damaged"),
        (good.replace(b"(3,), }" + b" " * 15, b"(3000000000000000,), }"), "damaged"),
    ]:
        Path("broken.npy").write_bytes(data)
        fails(command("run tools.gk doubled x=broken.npy"), "broken.npy", text)


class MakesAFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_run_never_unpickles(command):
    np.save("objects.npy", np.array([MakesAFolderWhenUnpickled()]), allow_pickle=True)
    Path("pickle.npy").write_bytes(pickle.dumps(MakesAFolderWhenUnpickled()))
    fails(command("run tools.gk doubled x=objects.npy"), "objects.npy", "pickled")
    fails(command("run tools.gk doubled x=pickle.npy"), "pickle.npy")
    assert not Path("unpickled").exists()


# gk check


def test_check(command):
    assert command("check heat.gk tools.gk") == (0, "", "")
    result = command("check nothing.gk bad.gk . heat.gk")
    fails(result, "nothing.gk", "bad.gk:2:7: error:", "      |       ^^^\n", "bad.gk:5:12: error:")
    assert "\x1b" not in result.err


def test_check_with_a_const_parameter_gives_the_errors(command):
    Path("axis.gk").write_text("kernel f(axis: const):\n    sped\n")
    fails(command("check axis.gk -D axis=1"), "`sped` is not defined")


def test_check_as_json(command):
    assert command("check --json heat.gk") == (0, "[]\n", "")
    status, out, err = command("check bad.gk --json nothing.gk")
    first, second, missing = json.loads(out)
    assert (status, err) == (1, "")
    place = [first[key] for key in ("file", "line", "column", "end_line", "end_column")]
    assert place == ["bad.gk", 2, 7, 2, 10] and "integer" in first["message"]
    assert "speed" in second["help"]
    assert missing.keys() == first.keys() and missing["file"] == "nothing.gk"


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(command, no_color, coloured):
    ours, theirs = pytest.importorskip("pty").openpty()
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        assert in_subprocess("check", "bad.gk", stderr=stderr, env=env).returncode == 1
        shown = terminal.read(4096)
    assert b"error:" in shown and (b"\x1b[" in shown) == coloured


# gk dump


@pytest.mark.parametrize("line", ["heat.gk", "tools.gk --type T=i16 -D f=negate --math fast"])
def test_dump_compiles_as_cuda(command, line):
    status, out, err = command(f"dump {line} --target cuda")
    assert (status, err) == (0, "") and "contiguous" in out
    harness.compile_cuda(out)


def test_dump_compiles_as_opencl(command, real_device):
    if real_device.backend != "opencl":
        pytest.skip("not OpenCL")
    import pyopencl

    (hardware, *_) = (
        d for p in pyopencl.get_platforms() for d in p.get_devices() if real_device.name in d.name
    )
    source = command("dump heat.gk --precision double").out
    context = pyopencl.Context([hardware])  # a program does not keep it alive
    program = pyopencl.Program(context, source).build("-w", cache_dir=False)
    assert any("step_arrays" in kernel.function_name for kernel in program.all_kernels())


def test_dump_options_reach_the_source(command):
    only = command("dump heat.gk --kernel step --target ir").out
    assert "step" in only and "step_arrays" not in only and "f64" not in only
    assert "f64" in command("dump heat.gk --target ir --precision double").out
    shift = command("dump tools.gk --kernel shift --type T=u16 -D BIAS=4321 --target ir").out
    assert "u16" in shift and "4321" in shift


def test_dump_says_when_it_guessed_a_type(command):
    Path("bits.gk").write_text("kernel low[T](x: mut T[n]):\n    x &= 1\n")
    fails(command("dump bits.gk"), "bits.gk:2", "--type T=TYPE")
    assert "--type" not in command("dump bits.gk --type T=f64").err
    assert command("dump bits.gk --type T=u8").status == 0


def test_dump_finds_arguments_that_fit(command):
    Path("fill.gk").write_text("kernel fill(D: const, x: mut D[..., n, m]):\n    x[...] = 3\n")
    assert "fill(x: i32[:, :])" in command("dump fill.gk --target ir -D D=i32").out


def test_dump_says_what_it_lacks(command):
    status, out, err = command("dump tools.gk")
    assert status == 0 and "doubled" in out
    assert err == "gk: warning: apply is left out: it needs -D f=VALUE\n"
    fails(command("dump tools.gk --kernel apply"), "-D f=VALUE")
    fails(command("dump tools.gk --kernel none"), "none", "shift")
    fails(command("dump tools.gk --type T=float32"), "float32", "f32")
    fails(command("dump tools.gk --type U=f32"), "U", "T")
    fails(command("dump bad.gk"), "bad.gk:2:7: error")


@pytest.mark.parametrize("target", ["opencl", "cuda", "ir", "header"])
def test_dump_needs_no_driver_package(command, target):
    args = "dump", "heat.gk", "--target", target
    done = in_subprocess(*args, before=NO_DRIVERS, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == command(" ".join(args))
    assert done.returncode == 0 and "step" in done.stdout


@pytest.mark.parametrize("options", ["", "--target cuda", "--target header", "--after schedule"])
def test_dump_is_coloured_only_on_a_terminal(command, monkeypatch, options):
    line = f"dump tools.gk --kernel doubled {options}"
    plain = command(line).out
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = command(line).out
    assert "\x1b" not in plain and "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert command(line).out == plain


def test_dump_after_each_pass(command):
    status, _, err = command("dump heat.gk --after fusion")
    passes = re.findall(r"^  (\w+) ", err, re.MULTILINE)
    assert status == 2 and passes[0] == "check" and len(passes) == 14
    Path("passes.gk").write_text(
        "kernel f(x: f32[n, m], at: i32[n, m], y: mut f32[n, m]):\n"
        "    twice = 2 * x\n"
        "    for i, j in parallel(n, m):\n"
        "        y[i, j] += twice[i, j] + x[0, at[i, j]]\n"
        "        assert y[i, j] != 0\n"
    )
    ir = {name: command(f"dump passes.gk --target cuda --after {name}").out for name in passes}
    assert all(re.search(r"^kernel \w*f\(", text, re.MULTILINE) for text in ir.values())
    assert "scatter_add" in ir["simplify"] and "scatter_add" not in ir["scatters"]
    assert "alloc(" in ir["scatters"] and "alloc(" not in ir["fuse"]
    assert ir["fuse"] == command("dump passes.gk --target ir").out
    assert "# On the host" in ir["plan"]
    assert ir["plan"].count("in_bounds") > ir["prove"].count("in_bounds") == 1
    assert "check_assert" in ir["prove"] and "check_assert" not in ir["failures"]
    assert "y: f32[:, :]" in ir["failures"] and "y: f32[:]" in ir["storage"]
    assert "parallel(" in ir["axes"] and "parallel(" not in ir["schedule"]


def test_a_closed_pipe_is_quiet(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        assert in_subprocess("dump", "heat.gk", stdout=stdout, stderr=subprocess.PIPE).stderr == ""


# gk devices and gk cache


def test_devices(command):
    status, out, _ = command("devices")
    assert status == 0 and f"The default is {gk.device()}." in out
    assert all(f"{d!s:10} {d.name}" in out for d in gk.devices())


def test_devices_says_how_to_mend_what_is_missing():
    done = in_subprocess("devices", before=NO_DRIVERS, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ["cuda       missing", "opencl     missing", "pip install", "default is reference"]:
        assert text in done.stdout


def test_cache(command, real_device, monkeypatch, tmp_path):
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "cache"))
    assert command("cache info").out.startswith(f"{tmp_path / 'cache'}\n0 entries")
    args = "run", "tools.gk", "doubled", "x=x.npy", "--device", str(real_device)
    assert in_subprocess(*args).returncode == 0
    assert "0 entries" not in command("cache info").out
    Path("cache/notes.bin").write_text("not gk's")
    assert command("cache clear").out.startswith("Removed ")
    assert "0 entries" in command("cache info").out and Path("cache/notes.bin").exists()


def test_cache_that_cannot_be_made(command, monkeypatch):
    monkeypatch.setenv("GK_CACHE_DIR", "heat.gk/cache")
    assert "no cache" in command("cache info").out
    assert command("check heat.gk") == (0, "", "")


def test_the_demo_draws_a_picture(tmp_path):
    image = pytest.importorskip("PIL.Image")
    demo = [sys.executable, harness.ROOT / "examples" / "heat.py", "--size=64", "--steps=20"]
    subprocess.run(demo, cwd=tmp_path, check=True, timeout=120)
    with image.open(tmp_path / "out" / "heat.png") as picture:
        before, after = np.hsplit(np.asarray(picture), 2)
    assert len(np.unique(before)) == 2 and len(np.unique(after)) > 100


def test_run_takes_a_kernel_by_the_name_it_was_imported_under(command):
    Path("lib.gk").write_text("kernel one() -> int:\n    return 1\n")
    Path("main.gk").write_text("from lib import one as uno\nkernel one() -> int:\n    return 2\n")
    assert command("run main.gk uno --device reference").out == "1\n"
