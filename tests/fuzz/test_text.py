"""No name or text of the user's can break out of a name, a comment or a string in generated code.

Each example is compiled by real compilers and run. Some fragments are code that would stop a
compiler, or change the answer, if it got out.
"""

import ctypes
import keyword
import shutil
import subprocess
import unicodedata
from unittest import mock

import gk
import harness
import numpy as np
import pytest
from drawing import examples
from gk.codegen.dump.listing import dump
from gk.runtime.launch import pysource
from hypothesis import example, given
from hypothesis import strategies as st

FRAGMENTS = [*"\"'\\\n\r\f?%} 1é😀\u2028\u202e\x85\x1a\x7f", "\\\n", "*/", "/*", "//", "??/", "??)"]
FRAGMENTS += ["%s", "%n", '");}', "{0}", "\\u0041", "\\x", '"""', "_Pragma(", 'R"(', "<:"]
FRAGMENTS += ["\n#error out\n", "\n#line 1\n"]
TEXTS = st.lists(
    st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8", exclude_characters="\0"), max_size=8
).map("".join)
FILE_NAMES = st.lists(TEXTS | st.sampled_from(["/", "\udcff", "\0", "a" * 600]), max_size=3).map(
    "".join
)

WORDS = """
    int long double signed struct union this new template typename operator namespace asm main
    kernel local global constant half float4 uint size_t printf barrier get_global_id dot min_
    threadIdx blockIdx warpSize atomicAdd dim3 NULL EOF NAN INFINITY M_PI FLT_MAX INT_MAX linux
    static_assert offsetof errno stdin defined __LINE__ __global__ __x _ _1 gk_faults gk_record
    gk_kernel_f user_gk_f x_offset x_v2 done again level lane k q v0 b1 k2 t3 p0 host self named
    rest mod divide dtype α alpha Δ é e u4e2d 中 ᐟ x·y
"""
USED = {"f32", "int", "parallel", "print", "region", "mut"}  # by the program below, or by gk
NAMES = (
    st.sampled_from(WORDS.split())
    | st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,5}", fullmatch=True)
    | st.text(st.characters(categories=["L"]), min_size=1, max_size=3)
    | st.sampled_from("ab").map(lambda end: "long" * 30 + end)
).map(lambda name: unicodedata.normalize("NFKC", name))
NAMES = NAMES.filter(lambda n: n.isidentifier() and not keyword.iskeyword(n) and n not in USED)

PROGRAM = """\
{doc}

struct {S}:
    {doc}
    {f}: f32
    {g}: f32 = 2

const {T} = [1, 2, 4]
uniform {u}: f32 = 8

def {h}({x}: {S}, {i}: int) -> f32:
    {doc}
    return {x}.{f} * {x}.{g} + {T}[{i} % 3]  # {comment}

kernel {K}({x}: mut f32[{n}], {s}: {S}) -> f32:
    {doc}
    {total} = f32(0)  # {comment}
    for {i} in parallel({n}):  # {comment}
        assert {x}[{i}] >= 0, {text}
        {x}[{i}] = {h}({s}, {i}) + {u}  # {comment}
        {total} += {x}[{i}]
        if {i} == 1:
            print({text}, {i})  # {comment}
    return {total}
"""
ROLES = ["S", "f", "g", "T", "u", "h", "K", "x", "n", "s", "i", "total"]
EVERYTHING = "".join(FRAGMENTS)


def hostile(test):
    """Gives `test` names, a file name and a text."""
    names = st.lists(NAMES, min_size=len(ROLES), max_size=len(ROLES), unique=True)
    test = example(names=WORDS.split()[1:][: len(ROLES)], file=EVERYTHING, text=EVERYTHING)(test)
    return given(names=names, file=FILE_NAMES, text=TEXTS)(test)


def load(names, file, text, device=None):
    names = dict(zip(ROLES, names, strict=True))
    comment = text.replace("\n", " ").replace("\r", " ")
    source = PROGRAM.format(**names, doc=repr(text), text=repr(text), comment=comment)
    module = gk.compile(source, name=file, device=device)
    return module, getattr(module, names["K"]), getattr(module, names["S"])(3)


@pytest.mark.slow
@examples(8)
@hostile
def test_devices_take_text_as_text(real_device, capfd, names, file, text):
    host, run = [], pysource.Source.run
    _, kernel, value = load(names, file, text + "marked", real_device)
    x = np.zeros(3, np.float32)
    capfd.readouterr()
    with mock.patch.object(
        pysource.Source, "run", lambda *args: host.extend(args[1]) or run(*args)
    ):
        assert kernel(x, value) == 49
    assert x.tolist() == [15, 16, 18]
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"{text}marked 1\n"
    assert host and "".join(host).isascii() and "marked" not in "".join(host)
    with harness.raises(gk.KernelAssertionError, f"{file}:19: ", text + "marked"):
        kernel(-x, value)


def dumped(target, names, file, text):
    program = load(names, file, text)[0]._Module__state.compiled.program.real()
    structs = [info.type for info in program.structs.values()]
    source = dump(list(program._specialised.values()), target, "ieee", structs, directives=True)
    assert source.isascii()
    assert all(line.isprintable() for line in source.split("\n"))
    return source


@pytest.mark.slow
@examples(25)
@hostile
def test_nvrtc_takes_text_as_text(names, file, text):
    harness.compile_cuda(dumped("cuda", names, file, text))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c11"), ("c++", "c++17")])
@examples(20)
@hostile
def test_the_header_takes_text_as_text(compiler, standard, names, file, text):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    language = standard.rstrip("17")
    command = [
        compiler,
        f"-std={standard}",
        "-Wall",
        "-Werror",
        "-fsyntax-only",
        "-x",
        language,
        "-",
    ]
    header = dumped("header", names, file, text)
    done = subprocess.run(command, input=header, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{header}"


@pytest.mark.parametrize("escape", ["\\0", "\\ud800"])
def test_a_string_holds_only_what_can_be_printed(escape):
    with harness.raises(gk.CompileError, "<source>:2:11", "cannot hold"):
        gk.compile(f'kernel f():\n    print("a{escape}")')
