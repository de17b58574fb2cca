"""C helper functions that move data: wide accesses, shuffles, atomics and reports of failures."""

from __future__ import annotations

import math

from ...dsl.ir.ops import BIN_MASK
from ...dsl.types import BOOL, F32, I32, I64, U32, Scalar, Type, scalar
from ..low import BY_HALVES
from ..plan import FAULT_WORDS
from .arithmetic import Arithmetic, Code
from .names import ascii_name

_TINY = (127 - 100) << 23  # the bits of the f32 2^-100

# Matching is slow on 64 bits or in part of a warp. So it is tried only if the whole warp is here,
# and its addresses have one high word. Threads with the same address then form a tree: in each
# round, one of even rank takes the sum of the next that is left, and the odd ones drop out.
_COMBINED_ADD = """
const {word} low = ({word})(size_t)p, high = ({word})((size_t)p >> 32);
{word} warp, same, earlier, later;
asm volatile("activemask.b32 %0;" : "=r"(warp));
if (warp == ~0U) asm volatile("match.all.sync.b32 %0, %1, -1;" : "=r"(warp) : "r"(high));
if (warp == ~0U) {{
    asm volatile("match.any.sync.b32 %0, %1, -1;" : "=r"(same) : "r"(low));
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(earlier));
    asm("mov.u32 %0, %%lanemask_gt;" : "=r"(later));
    later &= same;
    for (int rank = {popcount}(same & earlier); {ballot}(later != 0); rank >>= 1) {{
        const {item} next = {fetch}(value, {popcount}(~later & (later - 1)));
        if (later) value += next;
        later &= {ballot}((rank & 1) == 0);
    }}
    if (same & earlier) return;
}}
{add}(p, value);
"""
_BALLOT = """
{word} votes;
asm volatile("{{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }}"
    : "=r"(votes) : "r"(vote));
return votes;
"""
_FETCH = """
union {{ {item} value; {word} words[{words}]; }} both;
both.value = value;
#pragma unroll
for (int k = 0; k < {words}; k++)
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(both.words[k]) : "r"(lane));
return both.value;
"""


class MemoryHelpers:
    """Each public method defines a helper on first use, and returns its name."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.unit, self.target = arithmetic.unit, arithmetic.target

    def _name(self, type: Type) -> str:
        """A part of an identifier that is unique to the type, even if two structs share a name."""
        return type.name if isinstance(type, Scalar) else ascii_name(self.unit.type(type))

    def move(self, type: Type, count: int, *, load: bool) -> str:
        """`f(to, from)` copies `count` elements between global and private memory."""
        unit, item = self.unit, self.unit.type(type)
        size = count * type.dtype.itemsize
        width = math.gcd(16, size)
        aligned = unit.dialect.aligned.format(bytes=width)
        name = f"{self._name(type)}x{count}"
        pack = unit.define(
            ("pack", type, count),
            name,
            lambda new: f"typedef struct {aligned} {{ {item} v[{count}]; }} {new};",
        )
        space = unit.dialect.pointer_space["global"]
        each = f"#pragma unroll\nfor (int k = 0; k < {count}; k++)"
        if unit.dialect.vectors and not isinstance(type, Scalar) and width > 4:
            # NVIDIA's OpenCL compiler would split a struct's store, to leave out the fields that
            # have not changed. The narrow stores that remain are much slower than whole vectors.
            vector, vectors = f"{unit.type(U32)}{width // 4}", size // width
            head = f"union {{ {pack} pack; {vector} words[{vectors}]; }} both;"
            words = f"#pragma unroll\nfor (int k = 0; k < {vectors}; k++)"
            loads = f"{head}\n{words} both.words[k] = (({space}const {vector}*)from)[k];\n"
            loads += f"{each} to[k] = both.pack.v[k];"
            stores = f"{head}\n{each} both.pack.v[k] = from[k];\n"
            stores += f"{words} (({space}{vector}*)to)[k] = both.words[k];"
        else:
            loads = f"const {pack} pack = *({space}const {pack}*)from;\n{each} to[k] = pack.v[k];"
            stores = f"{pack} pack;\n{each} pack.v[k] = from[k];\n*({space}{pack}*)to = pack;"
        if load:
            return unit.helper(
                f"load_{name}", "void", f"{item}* to, {space}const {item}* from", lambda: loads
            )
        return unit.helper(
            f"store_{name}", "void", f"{space}{item}* to, const {item}* from", lambda: stores
        )

    def same(self, type: Type) -> str:
        """`f(value)` gives the value back."""
        item = self.unit.type(type)
        return self.unit.helper(f"same_{self._name(type)}", item, f"{item} a", lambda: "return a;")

    def shuffle(self, type: Type) -> str:
        """`f(value, distance)` is `low.Shuffle`. Most types are moved one 32-bit word at a time."""
        unit, item = self.unit, self.unit.type(type)
        word, shuffle = unit.type(U32), unit.dialect.shuffle
        if self._name(type) in unit.dialect.shuffled_types:
            body = shuffle.format(name="value")
        else:
            down = shuffle.format(name="word")
            one = unit.helper("shuffle_word", word, f"{word} word, int distance", lambda: down)
            words = -(-type.dtype.itemsize // 4)
            body = (
                f"union {{ {item} value; {word} words[{words}]; }} both;\nboth.value = value;\n"
                f"#pragma unroll\nfor (int k = 0; k < {words}; k++) "
                f"both.words[k] = {one}(both.words[k], distance);\nreturn both.value;"
            )
        params = f"{item} value, int distance"
        return unit.helper(f"shuffle_{self._name(type)}", item, params, lambda: body)

    def atomic(self, op: str, type: Scalar, space: str) -> str:
        """`f(pointer, value)` updates an element atomically, and returns its old value.

        A compare-and-swap ("cas") is `f(pointer, expected, value)`.
        """
        item, where = self.unit.type(type), self.unit.dialect.pointer_space[space]
        params = f"{where}{item}* p, {f'{item} expected, ' * (op == 'cas')}{item} value"
        if space == "private":
            return self.unit.helper(
                f"update_{op}_{type.name}",
                item,
                params,
                lambda: f"const {item} old = *p;\n*p = {self._next(op, type)};\nreturn old;",
            )
        # Each space has its own helper, since their instructions treat subnormals differently.
        suffix = "" if space == "global" else f"_{space}"
        return self.unit.helper(
            f"atomic_{op}_{type.name}{suffix}",
            item,
            params,
            lambda: self._native(op, type, space) or self._retried(op, type, space),
        )

    def combined_add(self, type: Scalar, add: str) -> str:
        """`f(pointer, value)` is `low.Combined`, in global memory. `add` names the atomic sum."""
        unit, item, word = self.unit, self.unit.type(type), self.unit.type(U32)
        names = {"item": item, "word": word, "words": type.bits // 32, "add": add}
        names["popcount"] = unit.dialect.bit_counts[32][0]
        names["ballot"] = unit.helper("ballot", word, "int vote", lambda: _BALLOT.format_map(names))
        params = f"{item} value, int lane"
        names["fetch"] = unit.helper(
            f"from_lane_{type.name}", item, params, lambda: _FETCH.format_map(names)
        )
        params = f"{unit.dialect.pointer_space['global']}{item}* p, {item} value"
        # Inlined at each of a 3-D stencil's hundred scatters, it would take seconds to compile.
        body = _COMBINED_ADD.format_map(names)
        return unit.helper(f"combined_add_{type.name}", "void", params, lambda: body, cold=True)

    def _builtin(self, op: str, type: Scalar, space: str, pointer: str, *values: str) -> str:
        name = self.unit.enabled(self.unit.dialect.atomics[op, type.bits])
        where = self.unit.dialect.pointer_space[space]
        return f"{name}(({where}{self.unit.type(type)}*){pointer}, {', '.join(values)})"

    def _native(self, op: str, type: Scalar, space: str) -> str | None:
        """The body of an atomic, or None if it needs the general loop of `_retried`."""
        arithmetic, floats = self.arithmetic, type.kind == "float"
        if op == "add_binned":
            return self._add_binned(type, space)
        if op == "load":
            bits = scalar("uint", type.bits)
            pointer = f"volatile {self.unit.dialect.pointer_space[space]}{self.unit.type(bits)}*"
            seen = f"const {self.unit.type(bits)} seen = *({pointer})p;"
            return f"{seen}\nreturn {arithmetic.bitcast(Code('seen'), bits, type).text};"
        if type.bits < 32 or (floats and op in ("min", "max")):
            return None
        if type.bits == 64 and not self.target.atomics64:
            return self._by_halves(op, space)
        if floats and op == "add":
            native = self.target.atomic_add_f64 if type.bits == 64 else self.target.atomic_add_f32
            return self._add_floats(type, space) if native else None
        extended = type.bits == 64 and op not in ("add", "exchange", "cas")
        if extended and not self.target.extended_atomics64:
            return None
        word = type if op in ("min", "max") else scalar("uint", type.bits)
        names = ("expected", "value") if op == "cas" else ("value",)
        values = [arithmetic.bitcast(Code(name), type, word).text for name in names]
        old = Code(self._builtin(op, word, space, "p", *values))
        return f"return {arithmetic.bitcast(old, word, type).text};"

    def _add_floats(self, type: Scalar, space: str) -> str:
        """Adds with the device's own instruction, wherever that gives the exact result.

        NVIDIA's instruction for an f32 in global memory flushes subnormals to zero. That changes
        nothing if the addend is 2^-100 or more in size: a subnormal is then less than a quarter of
        its last place, and the sum cannot be subnormal. A smaller addend takes the compare-and-swap
        loop, in which adding zero costs just a load.
        """
        assert self.unit.dialect.add_floats
        item, add = self.unit.type(type), self.unit.dialect.add_floats(type, space)
        if type is not F32 or space != "global" or self.arithmetic.math == "fast":
            return add
        params = f"{self.unit.dialect.pointer_space[space]}{item}* p, {item} value"
        exact = self.unit.helper(
            "atomic_add_tiny", item, params, lambda: self._retried("add", type, space), cold=True
        )
        bits = self.arithmetic.bitcast(Code("value"), type, U32).text
        return f"if (({bits} & 0x7fffffffU) < {_TINY:#010x}U) return {exact}(p, value);\n{add}"

    def _by_halves(self, op: str, space: str) -> str:
        """A 64-bit integer scatter, made of two 32-bit atomics. It cannot give the old value."""
        assert op in BY_HALVES
        word, where = self.unit.type(U32), self.unit.dialect.pointer_space[space]
        low = self._builtin(op, U32, space, "p", "low")
        high = self._builtin(op, U32, space, f"(({where}{word}*)p + 1)", "high")
        halves = f"const {word} low = ({word})value;\n{word} high = ({word})(value >> 32);"
        if op == "add":  # the thread that wraps the low half adds the carry
            return f"{halves}\nhigh += {low} + low < low;\nif (high) {high};\nreturn 0;"
        return f"{halves}\n{low};\n{high};\nreturn 0;"

    def _add_binned(self, type: Scalar, space: str) -> str:
        """Adds to one word of a reproducible float sum. The word's low bits hold its bin.

        A value with a higher bin replaces the word, one with a lower bin is dropped, and one with
        the same bin is added. Only replacing needs a compare-and-swap, so a word that many threads
        update is as quick as any atomic sum.

        An addition may land just after another thread has raised the bin. It is then subtracted
        again. If the bin rose once more in between, which wiped out the addition, then the
        subtraction is undone in turn.
        """
        word, where = self.unit.type(type), self.unit.dialect.pointer_space[space]
        swap = self._builtin("cas", type, space, "p", "seen", "value")
        add = self._builtin("add", type, space, "p", "amount")
        # The usual path enters no loop, because the threads of a warp diverge in a loop of atomics.
        return f"""\
{word} seen = *(volatile {where}{word}*)p;
int bin = value & {BIN_MASK};
if ((int)(seen & {BIN_MASK}) < bin) do {{
    const {word} found = {swap};
    if (found == seen) return seen;
    seen = found;
}} while ((int)(seen & {BIN_MASK}) < bin);
if ((int)(seen & {BIN_MASK}) > bin) return seen;
{word} amount = value - bin;
seen = {add};
if ((int)(seen & {BIN_MASK}) != bin) do {{
    bin = seen & {BIN_MASK};
    amount = 0 - amount;
    seen = {add};
}} while ((int)(seen & {BIN_MASK}) != bin);
return seen;"""

    def _next(self, op: str, type: Scalar) -> str:
        """An element's new value in C, in terms of `old`, `value` and `expected`."""
        if op in ("exchange", "load"):
            return "value" if op == "exchange" else "old"
        if op != "cas":
            return self.arithmetic.operation(op, type, [Code("old"), Code("value")]).text
        bits = scalar("uint", type.bits)
        old, expected = (
            self.arithmetic.bitcast(Code(n), type, bits).text for n in ("old", "expected")
        )
        return f"{old} == {expected} ? value : old"

    def _retried(self, op: str, type: Scalar, space: str) -> str:
        """Retries a compare-and-swap. A narrow value is swapped within its 32-bit word."""
        arithmetic, unit = self.arithmetic, self.unit
        bits, word = scalar("uint", type.bits), scalar("uint", max(32, type.bits))
        where, c_word, item = unit.dialect.pointer_space[space], unit.type(word), unit.type(type)
        new = arithmetic.bitcast(Code("next"), type, bits).text
        if type.bits < 32:
            start = (
                "const int skew = (int)((size_t)p & 3), shift = 8 * skew;\n"
                f"{where}{c_word}* word = ({where}{c_word}*)(({where}char*)p - skew);\n"
            )
            old = arithmetic.convert(Code("(seen >> shift)"), bits)
            new = f"(seen & ~({bits.limits[1]}U << shift)) | (({c_word}){new} << shift)"
        else:
            start, old = f"{where}{c_word}* word = ({where}{c_word}*)p;\n", Code("seen")
        swap = self._builtin("cas", word, space, "word", "seen", "wanted")
        return (
            f"{start}{c_word} seen = *(volatile {where}{c_word}*)word;\nfor (;;) {{\n"
            f"    const {item} old = {arithmetic.bitcast(old, bits, type).text};\n"
            f"    const {item} next = {self._next(op, type)};\n"
            f"    const {c_word} wanted = {new};\n"
            "    if (wanted == seen) return old;\n"
            f"    const {c_word} found = {swap};\n"
            "    if (found == seen) return old;\n    seen = found;\n}"
        )

    def faults_type(self) -> str:
        """The struct in which a thread keeps the record's address, `FirstFailure` and its mark."""
        where, long = self.unit.dialect.pointer_space["global"], self.unit.type(I64)
        fields = f"{where}{long}* record; int first; int failed;"
        return self.unit.define(
            "faults", "Faults", lambda name: f"typedef struct {{ {fields} }} {name};"
        )

    def mark(self) -> str:
        """`f(faults)` is false, and marks the thread as failed."""
        params, body = f"{self.faults_type()}* faults", "faults->failed = 1;\nreturn false;"
        return self.unit.helper("mark_failed", self.unit.type(BOOL), params, lambda: body)

    def report(self, count: int) -> str:
        """`f(faults, number, values...)` marks the thread as failed, and returns false.

        Only the stream's first failure writes the record.
        """
        assert count < FAULT_WORDS
        long = self.unit.type(I64)
        params = f"{self.faults_type()}* faults, int number" + "".join(
            f", {long} v{k}" for k in range(count)
        )
        claim = self._builtin(
            "cas", I32, "global", "faults->record", "0", "faults->first + number + 1"
        )
        stores = "".join(f"    faults->record[{k + 1}] = v{k};\n" for k in range(count))
        record = f"if (!faults->failed && {claim} == 0) {{\n{stores}}}"
        body = f"{record}\nfaults->failed = 1;\nreturn false;"
        return self.unit.helper(f"report{count}", self.unit.type(BOOL), params, lambda: body)
