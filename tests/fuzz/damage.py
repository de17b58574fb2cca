"""Damages correct programs, with typing mistakes and with changes that no person would make."""

import functools
import re

import gk
import harness
from generator import generate
from gk.codegen.dump.listing import dump
from gk.dsl.ir.verify import verify

_TOKEN = re.compile(r"\d[\w.]*|\w+|[-+*/<>=!&|^%]+|\S")
_CALL = re.compile(r"\b[\w.]+(?:\[[^][()]*\]|\([^][()]*\))")
_OPERATORS = "+ - * / // % ** @ & | ^ << >> < == != = += *= |= , : . and or in is if -> ;"
_VALUES = """
    0 -1 1.5 1j 1e999 2**63 2**40 None True ... () (1,) (1,2) [] [1] [1,2.0] [[1],[2]] 'a'
    n nan f32 u64 bool c64 f16 int real f32[3] f32[0] T range(3) parallel(3) add print
    zeros(3) zeros(()) zeros((0,2),u8) arange(4) iinfo(i8) [f32] [None] [(1,2)] ::0 1: :-1
"""
_WRAPPERS = "[{}] ({},) {}[0] {}[:] {}[None] {}[...] {}.T {}.shape {}.real {}() -{} ~{} {}@{}"
_CHARACTERS = "\t\n\r\f\0 \\#'\"()[]{}:,.@\xa0é“\u2028\ufeff\ud800"
_STATEMENTS = [
    *["break", "continue", "return", "return {}", "pass", "{0} = {0}", "{0} += {0}", "{}: f32"],
    *["assert {}", "print({})", "raise {}", "{0}, {0} = {0}", "{0}[...] = {0}", "{} = 1"],
    *["for {} in parallel(3): pass", "for _ in range({}): pass", "while {}: break", "{}"],
]


@functools.cache
def corpus():
    """Each kernel of the test programs and examples, with the declarations that it uses."""
    found = []
    for path in sorted([*harness.PROGRAMS.rglob("*.gk"), *harness.ROOT.glob("examples/*.gk")]):
        text = re.sub(r"(?m)^#.*\n", "", path.read_text(encoding="utf-8"))
        pattern = r"(?m)^(?:@.*\n)?(?:(\w+) |from std\S* import )(\w+).*\n(?:[ )].*\n|\n(?= ))*"
        parts = {m[2]: m for m in re.finditer(pattern, text) if m[1] != "from"}
        for name, part in parts.items():
            used = [name] if part[1] == "kernel" else []
            for each in used:
                words = dict.fromkeys(re.findall(r"\w+", parts[each][0]))
                used += [word for word in words if word in parts and word not in used]
            found += ["".join(parts[each][0] for each in reversed(used))] * bool(used)
    return found


@functools.cache
def _functions():
    """Every name that the language's manual lists."""
    manual = (harness.ROOT / "docs" / "language.md").read_text(encoding="utf-8")
    return sorted(set(re.findall(r"`([a-z_0-9]+)[`(]", manual)))


def _damage_once(text, pick):
    tokens = list(_TOKEN.finditer(text))
    words = [token for token in tokens if re.match(r"\w", token[0])] or tokens
    names = [w for w in words if not re.match(r"(if|for|in|def|kernel|return|mut|else)$", w[0])]
    value = pick([*(names or words), *_CALL.finditer(text)])
    lines = text.split("\n")
    at = pick(range(len(lines)))

    def put(match, new):
        return text[: match.start()] + new + text[match.end() :]

    def line(*new):
        return "\n".join([*lines[:at], *new, *lines[at + 1 :]])

    def call():
        args = [pick([value[0], value[0], pick(_VALUES.split()), pick(words)[0]]) for _ in range(3)]
        args[2] = f"{pick(['axis', 'dtype', 'keepdims', 'threads'])}={args[2]}"
        return put(value, f"{pick(_functions())}({', '.join(args[: pick([1, 1, 2, 2, 3])])})")

    def character():
        k = pick(range(len(text)))
        return text[:k] + pick(_CHARACTERS) + text[k + pick([0, 1]) :]

    indent = re.match(" *", lines[at])[0]
    ways = [
        *[lambda: put(value, pick(names or words)[0])] * 3,
        *[lambda: put(value, pick(_VALUES.split()))] * 4,
        *[call] * 4,
        *[lambda: put(value, pick(_WRAPPERS.split()).replace("{}", value[0]))] * 2,
        lambda: put(value, f"({value[0]} {pick(_OPERATORS.split()[:15])} {pick(_VALUES.split())})"),
        lambda: put(value, f"({value[0]} if {pick(words)[0]} else {pick(_VALUES.split())})"),
        lambda: put(pick(words), pick(_functions())),
        lambda: put(pick(tokens), pick(["", *_OPERATORS.split()])),
        lambda: line(indent + pick(_STATEMENTS).format(value[0]), lines[at]),
        lambda: line(indent + pick(lines).strip(), lines[at]),
        lambda: line(*pick([[], [lines[at][4:]], ["    " + lines[at]]])),
        lambda: text[: pick(range(len(text))) + 1],
        character,
    ]
    return pick(ways)()


def damaged(choices):
    def pick(options):
        return options[choices.below(len(options))]

    text = generate(choices).source if pick(range(8)) == 7 else pick(corpus())
    for _ in range(pick([1, 1, 1, 2, 3])):
        text = _damage_once(text, pick) if text.strip() else text
    return text, pick(["single", "single", "double", "mixed"])


def outcome(text, precision):
    """True if the text compiles to device source, False for a CompileError. All else raises."""
    try:
        module = gk.compile(text, name="damaged.gk", precision=precision)
    except gk.CompileError as error:
        assert error.file == "damaged.gk", "the error does not point into the user's file"
        assert 1 <= error.line <= text.count("\n") + text.count("\r") + 1
        assert f"damaged.gk:{error.line}:{error.column}: error: " in str(error)
        return False
    kernels = list(module._Module__state.compiled.program.real()._specialised.values())
    for kernel in kernels:
        verify(kernel)
    dump(kernels, "cuda", "ieee")
    return True
