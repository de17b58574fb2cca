"""The lines of `.gk` files, as the vendors' tools see them."""

import importlib.metadata
import os
import pickle
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import gk
import harness
import numpy as np
import pytest
from gk.cli import main
from gk.codegen.c.lines import file_name, without_directives
from gk.codegen.c.wrap import wrapped
from gk.dsl.span import Source

UTIL = """\
def wave(x: f32) -> f32:
    y = x * x
    return sqrt(y)

def bump(counts: mut i32[k], at: i32):
    counts[at] += 1
"""
MAIN = """\
from util import bump, wave

kernel run(x: f32[n], at: i32[n], y: mut f32[n], counts: mut i32[k]):
    for i in parallel(n):
        a = x[i] + 1
        bump(counts, at[i])
        y[i] = wave(a)

kernel fused(x: f32[n], y: mut f32[n]):
    a = x * 3
    y[...] = a + 1
"""
ODD_NAMES = [
    'a"b',
    "back\\slash\\",
    "line\n#error broke out\n",
    "é ü 日本",
    "what??/",
    "100%22",
    "lone\udcff",
    "x" * 5000,
    "",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "util.gk").write_text(UTIL)
    (tmp_path / "main.gk").write_text(MAIN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def dumped(capsys, *args):
    assert main(["dump", *map(str, args), "--target", "cuda"]) == 0
    return capsys.readouterr().out


def disassembled(source, folder):
    """Each instruction, with its file's name and line, then those of the calls that led there."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from gk.runtime.drivers import nvrtc

    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
        program = next(file.locate() for file in files if file.stem == "nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        program = shutil.which("nvdisasm") or pytest.skip("no nvdisasm")
    (folder / "a.cubin").write_bytes(nvrtc.compile_cuda(source, "ieee", 90))
    text = subprocess.check_output([program, "-c", "-gi", folder / "a.cubin"], text=True)
    found, places, fresh = [], [], True
    for line in text.splitlines():
        if place := re.search(r'//## File "(.*?)", line (\d+)', line):
            places = [*([] if fresh else places), (place[1], int(place[2]))]
            fresh = False
        elif instruction := re.search(r"/\*[0-9a-f]+\*/ +(.*?) *;", line):
            found.append((instruction[1], places))
            fresh = True
    return found


def lines_of(instructions, pattern):
    """The chains of `.gk` lines that these instructions are charged to."""
    return {
        " < ".join(f"{os.path.basename(file)}:{n}" for file, n in places if file.endswith(".gk"))
        for text, places in instructions
        if re.search(pattern, text)
    }


def test_the_cubin_has_the_lines_of_imports_and_helpers(folder, capsys):
    code = disassembled(dumped(capsys, "main.gk", "--kernel=run", "--lines"), folder)
    assert lines_of(code, r"LDG\.E\.128") == {"main.gk:5", "main.gk:6"}
    assert lines_of(code, r"STG\.E\.128") == {"main.gk:7"}
    assert lines_of(code, r"RED.*\.ADD") == {"util.gk:6"}
    assert "util.gk:3 < main.gk:7" in lines_of(code, r"MUFU\.RSQ")
    files = {file for _, places in code for file, _ in places if file.endswith(".gk")}
    assert files == {str(folder / "main.gk"), str(folder / "util.gk")}
    # No line drifts into the next kernel, or onto a line with no code.
    lines = {n for _, places in code for file, n in places if file.endswith("main.gk")}
    assert lines == {4, 5, 6, 7}


def test_fused_lines_keep_their_own_work(folder, capsys):
    code = disassembled(dumped(capsys, "main.gk", "--kernel=fused", "--lines"), folder)
    assert lines_of(code, r"LDG|FMUL") == {"main.gk:10"}
    assert lines_of(code, r"STG|FADD") == {"main.gk:11"}


def test_directives_change_no_machine_code(folder, capsys):
    path = harness.ROOT / "examples" / "heat.gk"
    plain, marked = (dumped(capsys, path, "--kernel=step", *more) for more in ([], ["--lines"]))
    assert "#line" not in plain and wrapped(without_directives(marked)) == plain != marked
    first, second = ([text for text, _ in disassembled(s, folder)] for s in (plain, marked))
    assert len(first) > 100 and first == second


def compiled_source(kernel, *args):
    (launch,) = kernel._dry(args, None)[1].launches
    return launch.variant.source


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_no_name_breaks_out(name, real_device):
    text = "kernel f(x: mut i32[n]):\n    x[...] = 7\n"
    module, x = gk.compile(text, name=name, device=real_device), np.zeros(3, np.int32)
    module.f(x)
    assert x.tolist() == [7, 7, 7]
    source = compiled_source(module.f, x)
    assert source.isascii()
    (spelt,) = re.findall(r'^#line 2 "([^"<]*|<source>)"$', source, re.MULTILINE)
    assert unquote(spelt) == name[-1000:] or "\udcff" in name or not name
    assert "#line" not in module.f.dump(x)


def test_an_odd_folder_compiles_as_cuda(tmp_path, capsys):
    folder = tmp_path / 'é "quoted" \\ ??'
    folder.mkdir()
    (folder / "f.gk").write_text("kernel f(x: mut i32[n]):\n    x[...] = 7\n")
    code = disassembled(dumped(capsys, folder / "f.gk", "--lines"), tmp_path)
    files = {unquote(file) for text, places in code if "STG" in text for file, _ in places}
    assert str(folder / "f.gk") in files


def test_the_source_is_the_same_from_any_folder_and_after_pickling(
    folder, real_device, monkeypatch
):
    args = np.zeros(4, "f4"), np.zeros(4, "i4"), np.zeros(4, "f4"), np.zeros(4, "i4")
    relative = gk.load("main.gk", device=real_device)
    monkeypatch.chdir("/")
    absolute = gk.load(folder / "main.gk", device=real_device)
    data = pickle.dumps(relative)
    shutil.rmtree(folder)
    sources = {compiled_source(m.run, *args) for m in (relative, absolute, pickle.loads(data))}
    (source,) = sources
    assert f'"{folder}/util.gk"' in source


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="no Oclgrind")
def test_oclgrind_names_the_line(folder):
    script = """
import gk, numpy as np
x = np.zeros(4, "f4")
at = np.array([0, 1, 2**28, 3], "i4")
gk.load("main.gk", checks=False, device="opencl").run(x, at, x.copy(), np.zeros(4, "i4"))
"""
    (folder / "main.gk").write_text(MAIN.replace("x[i] + 1", "x[at[i]]").replace("at[i])", "0)"))
    done = subprocess.run(
        ["oclgrind", sys.executable, "-c", script], capture_output=True, text=True
    )
    assert "Invalid read of size 4" in done.stderr, done.stderr
    assert re.search(r"At line 5 .*of .*main\.gk", done.stderr), done.stderr


@pytest.mark.parametrize("name", ["./", "//", "a/../"])
def test_a_name_like_a_folders_does_not_reach_nvrtc(name):
    """Releases 12.9 and 13.0 crash on it."""
    assert file_name(Source(name, "")) == name[:-1] + "%2F"
