"""How CUDA and OpenCL C differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    types: Mapping[str, str]
    long_suffix: str
    float_suffix: str  # of the f32 version of a math function
    function: str
    entry: str  # takes `threads`
    free_entry: str  # when the driver chooses the size of groups
    table: str
    restrict: str
    pointer_space: Mapping[str, str]
    shared: str
    barrier: str
    builtins: Mapping[str, str]  # take `axis`
    bitcasts: Mapping[tuple[str, str], str]  # by the kind and width of the result
    aligned: str  # takes `bytes`
    literal: str  # takes `type` and `items`
    static_assert: str  # takes `test`, `name`
    offset_of: str  # takes `type`, `field`


def _integers(signed_char: str, long: str, unsigned: str) -> dict[str, str]:
    words = {8: "char", 16: "short", 32: "int", 64: long}
    signed = {f"i{bits}": word for bits, word in words.items()} | {"i8": signed_char}
    return signed | {f"u{bits}": unsigned + word for bits, word in words.items()}


_FLOATS = {"f16": "gk_f16", "f32": "float", "f64": "double"}

CUDA = Dialect(
    types={"bool": "bool", **_integers("signed char", "long long", "unsigned "), **_FLOATS},
    long_suffix="LL",
    float_suffix="f",
    function="static __device__ inline",
    entry='extern "C" __global__ void __launch_bounds__({threads})',
    free_entry='extern "C" __global__ void',
    table="static __device__ const",
    restrict="__restrict__",
    pointer_space={"global": "", "shared": "", "private": ""},
    shared="__shared__",
    barrier="__syncthreads();",
    builtins={
        "thread": "threadIdx.x",
        "threads": "blockDim.x",
        "group": "blockIdx.x",
        "groups": "gridDim.x",
    },
    bitcasts={
        ("float", "32"): "__uint_as_float",
        ("float", "64"): "__longlong_as_double",
        ("int", "32"): "__float_as_int",
        ("uint", "32"): "__float_as_uint",
        ("int", "64"): "__double_as_longlong",
        ("uint", "64"): "(unsigned long long)__double_as_longlong",
    },
    aligned="__align__({bytes})",
    literal="{type}{items}",
    static_assert='static_assert({test}, "{name}");',
    offset_of="(size_t)__INTADDR__(&(({type}*)0)->{field})",
)

OPENCL = Dialect(
    # OpenCL allows no bool in an argument or a buffer.
    types={"bool": "uchar", **_integers("char", "long", "u"), **_FLOATS},
    long_suffix="L",
    float_suffix="",
    function="static inline",
    entry="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    free_entry="__kernel void",
    table="__constant",
    restrict="restrict",
    pointer_space={"global": "__global ", "shared": "__local ", "private": ""},
    shared="__local",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    builtins={
        "thread": "get_local_id(0)",
        "threads": "get_local_size(0)",
        "group": "get_group_id(0)",
        "groups": "get_num_groups(0)",
        "item": "get_global_id({axis})",
        "offset": "get_global_offset(0)",
    },
    bitcasts={
        (kind, bits): f"as_{name}"
        for kind, names in {
            "float": ("float", "double"),
            "int": ("int", "long"),
            "uint": ("uint", "ulong"),
        }.items()
        for bits, name in zip(("32", "64"), names, strict=True)
    },
    aligned="__attribute__((aligned({bytes})))",
    literal="({type}){items}",
    static_assert="typedef char gk_check_{name}[{test} ? 1 : -1];",
    offset_of="__builtin_offsetof({type}, {field})",
)

DIALECTS = {"cuda": CUDA, "opencl": OPENCL}
