"""C names for the user's names, and the user's text as comments and strings."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from ...dsl.ir.ops import OPERATIONS

_KEYWORDS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum errno explicit
    export extern false float for friend goto i386 if imaginary inline int linux long main
    mutable namespace new noexcept not not_eq nullptr offsetof operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof
    static static_assert static_cast std stderr stdin stdout struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unix unsigned
    using virtual void volatile while xor xor_eq NULL
""".split()  # noqa: SIM905
_DEVICE_WORDS = """
    barrier blockDim blockIdx constant defined dim3 generic global gridDim half kernel
    kernel_exec local pipe printf quad read_only read_write threadIdx uchar uint ulong uniform
    ushort va_arg va_copy va_end va_list va_start vec_step warpSize write_only
""".split()  # noqa: SIM905
_CALLED = {*OPERATIONS, "fabs", "rint"} - {"add", "sub", "mul", "div", "mod", "neg", "spread"}
_ON_DEVICES = {*_DEVICE_WORDS, *_CALLED, *(f"{name}f" for name in _CALLED)}
_TYPEDEFS = r".*_t|[A-Z][A-Z0-9]*_[A-Z0-9_]*"
# Vector types, families of built-in functions, and what a vendor's headers may define as macros.
_DEVICE_NAMES = (
    r"(u?(char|short|int|long|longlong)|float|double|half|bool|quad)\d+(x\d+)?(_\d+a)?"
    r"|(cl|cles|get|as|convert|atomic|atom|vload|vstore)_.*|cuda[A-Z].*|atomic[A-Z].*"
    r"|[A-Z][A-Z0-9]+|[A-Z]{2,}_.*"
)


def ascii_name(name: str) -> str:
    """`α` becomes `alpha`, and `é` becomes `e`."""
    parts = []
    for letter in unicodedata.normalize("NFKD", name):
        if letter.isascii():
            parts.append(letter if letter.isalnum() else "_")
        elif (title := unicodedata.name(letter, "")).startswith("GREEK"):
            parts.append(re.sub("[^a-z]", "", title.split()[-1].lower()))
        elif not unicodedata.combining(letter):
            parts.append(f"u{ord(letter):04x}")
    return re.sub("_+", "_", "".join(parts)).strip("_")[:80]


def identifier(name: str, *, for_devices: bool = True) -> str:
    """A form of `name` that is free in C and C++, and with `for_devices` in CUDA and OpenCL."""
    plain = ascii_name(name)
    if not plain or plain[0].isdigit():
        return f"v{plain}"
    if plain.startswith("gk_"):
        return f"user_{plain}"
    taken = plain in _KEYWORDS or re.fullmatch(_TYPEDEFS, plain)
    if for_devices and not taken:
        taken = plain in _ON_DEVICES or re.fullmatch(_DEVICE_NAMES, plain)
    return f"{plain}_" if taken else plain


class Names:
    """Gives out names that differ from all others in scope."""

    def __init__(self, *, for_devices: bool = True) -> None:
        self._for_devices = for_devices
        self._used: dict[str, None] = {}
        self._next: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        name = base = identifier(wanted, for_devices=self._for_devices)
        while name in self._used:
            self._next[base] = number = self._next.get(base, 1) + 1
            name = f"{base.rstrip('_')}_v{number}"
        self._used[name] = None
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        mark, counters = len(self._used), dict(self._next)
        yield
        while len(self._used) > mark:
            self._used.popitem()
        self._next = counters


def comment(text: str) -> str:
    """A C comment of one line, in ASCII.

    A backslash at its end would join the next line to it. So backslashes are replaced, and so is
    `??`, which starts the trigraph for one.
    """
    plain = "".join(c if " " <= c <= "~" else ascii_name(c) or " " for c in text[:200])
    return f"// {plain.replace(chr(92), '/').replace('??', '? ?').replace('??', '? ?')}".rstrip()


def paragraph(text: str) -> str:
    """A comment of as many lines as it takes."""
    return "\n".join(map(comment, textwrap.wrap(text, 96, subsequent_indent="    ")))


def format_text(text: str) -> str:
    """Escapes text so that it prints as it is from inside a `printf` format."""
    plain = re.compile(r"[ !#-$&->@-\[\]-~]")
    data = text.encode("utf-8", "replace").replace(b"\0", b" ")
    return "".join(
        chr(b) if plain.match(chr(b)) else "%%" if chr(b) == "%" else f"\\{b:03o}" for b in data
    )
