"""Reading source, its syntax errors, and the limits on its size."""

import ast
import codecs
import re

import pytest
from gk.dsl import syntax
from gk.dsl.errors import CompileError
from gk.dsl.syntax import lexer, parser, source
from hypothesis import given
from hypothesis import strategies as st

TEXT = (
    '"""Doc."""\n\nkernel f(x: mut f32[n]):  # café\n    for i in parallel(n):\n        x[i] = 1\n'
)


def parse(text):
    return parser.parse(source.from_text(text, "t.gk"))


def expression(text):
    return parse(f"const A = {text}").declarations[0].value


def errors(text):
    with pytest.raises(CompileError) as caught:
        parse(text)
    return caught.value.diagnostics


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("    ", "\t").encode(),
        TEXT.replace("\n", "  \t\n").encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("café", "“café” €").encode("cp1252"),
    ],
)
def test_files_read_alike(data, tmp_path):
    (tmp_path / "t.gk").write_bytes(data)
    file = parser.parse(source.read(tmp_path / "t.gk", "t.gk"))
    assert file == parse(TEXT)
    assert file.declarations[0].body[0].body[0].span.line == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_character_is_kept(encoding, tmp_path):
    # In Windows-1252, the bytes of `ß“` also make a character of UTF-8.
    text = 'const A = "„Fuß“ €"\n# é\n'
    (tmp_path / "t.gk").write_bytes(text.encode(encoding))
    assert source.read(tmp_path / "t.gk", "t.gk").text == text


def test_lines_of_two_encodings(tmp_path):
    (tmp_path / "t.gk").write_bytes("# é\n".encode("cp1252") + "# é\n".encode())
    assert source.read(tmp_path / "t.gk", "t.gk").text == "# é\n# é\n"


def test_damaged_utf_16(tmp_path):
    (tmp_path / "t.gk").write_bytes(TEXT.encode("utf-16")[:-1])
    with pytest.raises(CompileError, match="starts as UTF-16 but is not"):
        source.read(tmp_path / "t.gk", "t.gk")


def bracketed(node):
    match node:
        case syntax.Name():
            return node.id
        case syntax.Unary():
            return f"({node.op} {bracketed(node.operand)})"
        case syntax.Conditional():
            parts = map(bracketed, (node.then, node.condition, node.otherwise))
            return "({} if {} else {})".format(*parts)
    first, *rest = map(bracketed, node.operands)
    ops = [node.op] * len(rest) if isinstance(node, syntax.Logic) else node.ops
    return f"({first}{''.join(f' {op} {x}' for op, x in zip(ops, rest, strict=True))})"


OPERATORS = [
    "+",
    "-",
    "*",
    "/",
    "//",
    "%",
    "**",
    "@",
    "&",
    "|",
    "^",
    "<<",
    ">>",
    "<",
    "<=",
    "==",
    "!=",
    "and",
    "or",
]
EXPRESSIONS = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(OPERATORS), inner).map(" ".join),
        st.tuples(st.sampled_from("-+~"), inner).map("".join),
        st.tuples(inner, inner, inner).map(lambda t: "({} if {} else {})".format(*t)),
        inner.map("(not {})".format),
    ),
)


@given(EXPRESSIONS)
def test_precedence_is_pythons(text):
    assert ast.dump(ast.parse(bracketed(expression(text)))) == ast.dump(ast.parse(text))


@pytest.mark.parametrize(
    "text", ["0x_ff", "0b11", "1_000", "1e-3", ".5", "2.", "1.5e+3j", "'a\\n' 'b'"]
)
def test_literals_are_pythons(text):
    assert repr(expression(text).value) == repr(ast.literal_eval(text))


def test_the_lexer_suits_the_first_releases_of_python_3_11(capsys):
    """They match these two constructs wrongly, and Debian 12 has one of them."""
    re.compile(lexer._TOKEN.pattern, lexer._TOKEN.flags | re.DEBUG)
    assert set(re.findall("MAX_REPEAT|POSSESSIVE|ATOMIC", capsys.readouterr().out)) == {
        "MAX_REPEAT"
    }


def test_declaring_words_are_names_elsewhere():
    text = (
        "kernel kernel(mut: mut f32[n], const: const, struct: f32):\n    uniform = kernel = mut\n"
    )
    (kernel,) = parse(text).declarations
    assert kernel.name == "kernel"
    assert [(p.name, p.mutable, p.const) for p in kernel.params] == [
        ("mut", True, False),
        ("const", False, True),
        ("struct", False, False),
    ]


@pytest.mark.parametrize(
    ("body", "line", "column", "text"),
    [
        ("    x =\xa01", 2, 8, "non-breaking space"),
        ("\xa0   x = 1", 2, 1, "non-breaking space"),
        ("    print(“a”)", 2, 11, "curly quote"),
        ("    x = 1 − 2", 2, 11, "dash"),
        ("    x = 1\x00", 2, 10, "U+0000"),
        ("        x = 1\n\ty = 2", 3, 1, "ambiguous indentation"),
        ("    if a:\n        x = 1\n      y = 2", 4, 1, "indentation"),
        ("    x = 1\n        y = 2", 3, 9, "unexpected indentation"),
        ("    x = (1,\n    y = 2", 2, 9, "never closed"),
        ("    x = (1]", 2, 11, "does not match"),
        ("    x = 'a", 2, 9, "never closed"),
        ("    x = 1.5f", 2, 9, "valid number"),
        ("    x = 1 +", 2, 12, "expected an expression"),
        ("    if a\n        pass", 2, 9, "expected `:`"),
        ("    f(x) = 1", 2, 5, "cannot assign"),
        ("    f(a=1, 2)", 2, 12, "positional"),
        ("    x = lambda: 1", 2, 9, "not part of gk"),
        ("    print(f'{x}')", 2, 11, "f-strings"),
        ("    def g():\n        pass", 2, 5, "top level"),
        ("    pass\nimport util", 3, 1, "cannot be imported"),
    ],
)
def test_errors_name_their_cause(body, line, column, text):
    first = errors(f"def f():\n{body}\n")[0]
    assert (first.span.line, first.span.column) == (line, column)
    assert text in first.message


def test_each_declaration_reports_its_own_error():
    found = errors("def f(:\n    pass)\nconst A = 1\nconst B = 1 +\nstruct S\n    a: f32\n")
    assert [d.span.line for d in found] == [1, 4, 5]


@given(st.lists(st.sampled_from([*TEXT.split(" "), "\n", "\t", "@", "'", "\\", ")", "else"])))
def test_any_text_parses_or_gets_a_diagnostic(words):
    try:
        assert isinstance(parse(" ".join(words)), syntax.File)
    except CompileError as error:
        assert str(error).startswith("t.gk:")


@pytest.mark.parametrize(
    "text",
    [
        "const A = " + "(" * 50_000 + "1" + ")" * 50_000,
        "const A = " + "-" * 5000 + "1",
        "const A = 2" + " ** 2" * 5000,
        "const A = a" + ".b" * 5000,
        "def f():\n" + "".join(" " * k + "if a:\n" for k in range(1, 200)),
    ],
    ids=["brackets", "signs", "powers", "fields", "blocks"],
)
def test_nesting_limit(text):
    assert "100 levels of nesting" in errors(text)[0].message


def test_size_limit(tmp_path):
    (tmp_path / "t.gk").write_bytes(b"#" * (4 * 2**20 + 1))
    with pytest.raises(CompileError, match="4 MB"):
        source.read(tmp_path / "t.gk", "t.gk")
    assert "4 MB" in errors("#" * (4 * 2**20 + 1))[0].message


def test_tables_are_cached_and_damage_is_a_miss(tmp_path, monkeypatch):
    def parse_afresh(folder):
        monkeypatch.setattr(parser, "_parser", None)
        return parser.parse(source.from_text(TEXT, "t.gk"), folder)

    expected = parse_afresh(tmp_path)
    (entry,) = tmp_path.iterdir()
    written = entry.stat().st_ino
    assert parse_afresh(tmp_path) == expected
    assert entry.stat().st_ino == written
    entry.write_bytes(entry.read_bytes()[:1000])
    assert parse_afresh(tmp_path) == expected
    assert entry.stat().st_size > 1000
    assert parse_afresh(entry / "not a folder") == expected
