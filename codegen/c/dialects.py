"""How the languages that the printer writes differ.

The rest of `c/` never asks which dialect it prints. A new one is a `Dialect` here, and a name in
`Target.dialect`. A field that "takes" a name is a template for `str.format`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...dsl.types import F32, Scalar


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A field with a default stands for a feature that a language may lack."""

    # The file
    options: tuple[str, str]  # how a reader must compile a dump: for exact math, and for fast
    contraction: str = ""  # a pragma that takes `state`, ON or OFF, if no option controls fusing
    extensions: Mapping[str, str] = field(default_factory=dict)  # the pragma that a name needs

    # Declarations
    types: Mapping[str, str]  # by gk's name for the scalar
    vectors: bool = False  # it has OpenCL's vector types, such as `float8`
    function: str
    cold_function: str  # one that is not inlined
    entry: str  # takes `threads`, `hint`, and `resident`, which is empty or like ", 2"
    free_entry: str  # when the driver chooses the size of groups
    scalar_hint: str = ""  # the `hint` that keeps a compiler from vectorising across work-items
    offsets: bool = False  # an array arrives as its allocation and an offset, not as one pointer
    table: str
    restrict: str
    pointer_space: Mapping[str, str]  # by `low.Space`
    shared: str
    extra_shared: str = ""  # declares the shared memory that a launch asks for; takes `name`
    aligned: str  # takes `bytes`
    static_assert: str  # takes `test` and `name`
    offset_of: str  # takes `type` and `field`

    # Values
    long_suffix: str
    literal: str  # a struct's value; takes `type` and `items`
    literal_needs_alias: bool = False  # the `type` there must be one word
    # NVRTC 13.0 crashes on `{c ? S{..} : S{..}}`, but not if the choice passes through a function.
    wraps_chosen_members: bool = False
    names_infinity: bool = False  # it defines INFINITY and NAN
    prints_strings: bool = False  # `%s` may take a string that is chosen at run time

    # Operations
    float_suffix: str = ""  # of the f32 version of a math function
    fast_prefix: str = ""  # of a GPU's quick version of one, if no option selects that
    bitcasts: Mapping[tuple[str, str], str]  # by the kind and width of the result
    bit_counts: Mapping[int, tuple[str, str]]  # popcount and clz, by the operand's width
    # The bodies of functions that convert `a`, for a target without `converts_f16`. They are keyed
    # by the type of `a`: an f16 becomes an f32, and the others become an f16.
    f16_conversions: Mapping[str, str] = field(default_factory=dict)

    # Threads
    builtins: Mapping[str, str]  # by `low.Builtin.name`; each takes `axis`
    barrier: str
    warp_barrier: str = ""  # for a target with `shuffles`
    shuffle: str = ""  # returns the variable `name` of the thread `distance` further on in the warp
    shuffled_types: tuple[str, ...] = ()  # those that `shuffle` takes whole; others go word by word
    atomics: Mapping[tuple[str, int], str]  # by the operation and the width of its integers
    # The body of a function that adds `value` to the float at `p` in a space, and returns the old
    # value. It is for a target with `atomic_add_f32` or `atomic_add_f64`.
    add_floats: Callable[[Scalar, str], str] | None = None


def _integers(signed_char: str, long: str, unsigned: str) -> dict[str, str]:
    words = {8: "char", 16: "short", 32: "int", 64: long}
    signed = {f"i{bits}": word for bits, word in words.items()} | {"i8": signed_char}
    return signed | {f"u{bits}": unsigned + word for bits, word in words.items()}


def _add_floats_in_ptx(type: Scalar, space: str) -> str:
    r = "f" if type is F32 else "d"
    instruction = f"atom.{space}.add.{type.name} %0, [%1], %2;"
    address = '"l"(p)' if space == "global" else '"r"((uint)(size_t)p)'
    operands = f'"={r}"(old) : {address}, "{r}"(value) : "memory"'
    return f'{_FLOATS[type.name]} old;\nasm volatile("{instruction}" : {operands});\nreturn old;'


def _by_f16c(instruction: str, portable: str) -> str:
    """Prefers x86's instruction. PoCL's portable code takes ten times as long to build and run."""
    return f"#ifdef __F16C__\n{instruction}\n#else\n{portable}\n#endif"


_FLOATS = {"f16": "gk_f16", "f32": "float", "f64": "double"}
_BASE, _EXTENDED = ("add", "exchange", "cas"), ("min", "max", "and", "or", "xor")  # atomics

CUDA = Dialect(
    options=(
        "Compile with --fmad=false, and without --use_fast_math.",
        "Compile with --use_fast_math.",
    ),
    types={"bool": "bool", **_integers("signed char", "long long", "unsigned "), **_FLOATS},
    long_suffix="LL",
    float_suffix="f",
    function="static __device__ inline",
    cold_function="static __device__ __noinline__",
    entry='extern "C" __global__ void __launch_bounds__({threads}{resident})',
    free_entry='extern "C" __global__ void',
    table="static __device__ const",
    restrict="__restrict__",
    pointer_space={"global": "", "shared": "", "private": ""},
    shared="__shared__",
    barrier="__syncthreads();",
    warp_barrier="__syncwarp();",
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
    extra_shared="extern __shared__ __align__(16) char {name}[];",
    literal_needs_alias=True,
    wraps_chosen_members=True,
    prints_strings=True,
    bit_counts={32: ("__popc", "__clz"), 64: ("__popcll", "__clzll")},
    shuffle="return __shfl_down_sync(0xffffffffU, {name}, distance);",
    shuffled_types=("f32", "i32", "u32"),
    atomics={
        (op, bits): "atomic" + {"exchange": "Exch", "cas": "CAS"}.get(op, op.title())
        for op in _BASE + _EXTENDED
        for bits in (32, 64)
    },
    add_floats=lambda type, space: "return atomicAdd(p, value);",
)

_OPENCL_ATOMICS = {
    (op, bits): prefix + {"exchange": "xchg", "cas": "cmpxchg"}.get(op, op)
    for op in _BASE + _EXTENDED
    for bits, prefix in ((32, "atomic_"), (64, "atom_"))
}
_ENABLE = "#pragma OPENCL EXTENSION cl_khr_{} : enable"
_STORE_HALF = "vstore_half_rte(a, 0, (half*)&r);"
_STORE_F32_AS_HALF = _by_f16c("__builtin_store_halff(a, (half*)&r);", _STORE_HALF)

OPENCL = Dialect(
    options=(
        "Build with -cl-fp32-correctly-rounded-divide-sqrt.",
        "Build with -cl-mad-enable -cl-denorms-are-zero.",
    ),
    contraction="#pragma OPENCL FP_CONTRACT {state}",
    extensions={
        "double": _ENABLE.format("fp64"),
        **{_OPENCL_ATOMICS[op, 64]: _ENABLE.format("int64_base_atomics") for op in _BASE},
        **{_OPENCL_ATOMICS[op, 64]: _ENABLE.format("int64_extended_atomics") for op in _EXTENDED},
    },
    # OpenCL allows no bool in an argument or a buffer.
    types={"bool": "uchar", **_integers("char", "long", "u"), **_FLOATS},
    long_suffix="L",
    function="static inline",
    cold_function="static __attribute__((noinline))",
    entry="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) {hint}void",
    free_entry="__kernel void",
    table="__constant",
    restrict="restrict",
    pointer_space={"global": "__global ", "shared": "__local ", "private": ""},
    shared="__local",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    warp_barrier='asm volatile("bar.warp.sync -1;" ::: "memory");',
    builtins={
        "thread": "get_local_id(0)",
        "threads": "get_local_size(0)",
        "group": "get_group_id(0)",
        "groups": "get_num_groups(0)",
        "item": "get_global_id({axis})",
        "offset": "get_global_offset(0)",
    },
    bitcasts={
        ("float", "32"): "as_float",
        ("float", "64"): "as_double",
        ("int", "32"): "as_int",
        ("uint", "32"): "as_uint",
        ("int", "64"): "as_long",
        ("uint", "64"): "as_ulong",
    },
    aligned="__attribute__((aligned({bytes})))",
    literal="({type}){items}",
    static_assert="typedef char gk_check_{name}[{test} ? 1 : -1];",
    offset_of="__builtin_offsetof({type}, {field})",
    vectors=True,
    scalar_hint="__attribute__((vec_type_hint(float4))) ",
    offsets=True,
    names_infinity=True,
    fast_prefix="native_",
    bit_counts=dict.fromkeys((32, 64), ("popcount", "clz")),
    f16_conversions={
        "f16": _by_f16c(
            "return __builtin_load_halff((const half*)&a);",
            "return vload_half(0, (const half*)&a);",
        ),
        "f32": f"gk_f16 r;\n{_STORE_F32_AS_HALF}\nreturn r;",
        "f64": f"gk_f16 r;\n{_STORE_HALF}\nreturn r;",
    },
    shuffle='asm volatile("shfl.sync.down.b32 %0, %0, %1, 31, -1;" : "+r"({name}) : "r"(distance));'
    "\nreturn {name};",
    atomics=_OPENCL_ATOMICS,
    add_floats=_add_floats_in_ptx,
)

DIALECTS = {"cuda": CUDA, "opencl": OPENCL}
