"""CUDA source to a cubin. This needs no GPU and no driver."""

from __future__ import annotations

import importlib
from functools import cache as once
from typing import Any

from ...dsl.errors import DeviceError
from ...dsl.signature import Math

INSTALL = "`pip install 'gk[cuda13]'`, or 'gk[cuda12]' if `nvidia-smi` shows CUDA 12"
_EXACT = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


@once
def _library() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except Exception as error:  # a missing shared library has no one class
        raise DeviceError(f"NVRTC cannot be loaded ({error}); {INSTALL}") from None
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed: {result[0]!r}")
    return result[-1]


def version() -> str:
    """NVRTC's version and the wheel's, since NVRTC's own leaves out the patch level."""
    nvrtc = _library()
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor} {importlib.import_module('cuda.bindings').__version__}"


def options(math: Math, arch: int) -> list[str]:
    """`arch` is a compute capability such as 90. One newer than NVRTC knows gets PTX."""
    known = _checked(_library().nvrtcGetSupportedArchs())
    if arch < min(known):
        raise DeviceError(f"this NVRTC is too new for sm_{arch}; `pip install 'gk[cuda12]'`")
    target = f"sm_{arch}" if arch in known else f"compute_{max(k for k in known if k < arch)}"
    modes = ("--use_fast_math",) if math == "fast" else _EXACT
    # `--minimal` leaves out headers that gk does not use, which makes short builds quicker.
    minimal = ("--minimal",) if _library().nvrtcVersion()[1:] >= (12, 4) else ()
    return [f"--gpu-architecture={target}", "--std=c++17", "-lineinfo", *minimal, *modes]


def compile_cuda(source: str, math: Math, arch: int) -> bytes:
    nvrtc = _library()
    flags = [flag.encode() for flag in options(math, arch)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"gk.cu", 0, [], []))

    def output(kind: str) -> bytes:
        data = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, data))
        return bytes(data)

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC could not compile gk's source:\n{log}")
        return output("PTX" if b"compute_" in flags[0] else "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
