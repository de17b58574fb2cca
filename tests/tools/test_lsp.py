"""`gk lsp`, through a real client over standard input and output."""

import asyncio
import subprocess
import sys
from pathlib import Path

import harness
import pytest

types = pytest.importorskip("lsprotocol.types")
LanguageClient = pytest.importorskip("pygls.lsp.client").LanguageClient

UTIL = '''"""Shared shapes."""

struct Body:
    """A point mass."""
    at: f32[3]
    mass: f32 = 1

def weight(b: Body, g: f32 = 9.81) -> f32:
    """The force on a body."""
    return g * b.mass
'''
MAIN = '''from util import Body, weight as force
from std.random import philox

const TILE = 16
uniform gain: real = 2

struct Pair[T]:
    first: T
    second: T

kernel pull(bodies: Body[n], u: f64[n, m], out: mut f32[n]) -> f32:
    """Weighs everything."""
    total = 0
    half = 0.5
    inner = u[1:-1, :] * 2
    for i in parallel(n):
        w = force(bodies[i], g=gain)
        total += w
        out[i] = w * half
    for i in parallel(TILE):
        w = i32(i) + 1
        p = Pair(w, w)
        out[i] = p.second
    return total + f32(sum(inner)) + sqrt(bodies[0].at[1])

kernel scale[T](x: mut T[...], by: T):
    scaled = x * by
    x[...] = scaled

def mask[T](x: T):
    low = x & 7
    return low
'''


class Editor:
    """Positions are given as a text with `|` at the cursor, which must occur in the document."""

    def __init__(self, folder, *options, encodings=None):
        self.folder, self.texts, self.version = folder, {}, 0
        self.loop, self.client, self.published = asyncio.new_event_loop(), None, {}
        self.loop.run_until_complete(self._start(options, encodings))

    async def _start(self, options, encodings):
        self.client = LanguageClient("test", "1")

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def note(params):
            self.published[params.uri] = params

        await self.client.start_io(sys.executable, "-m", "gk", "lsp", *options, cwd=self.folder)
        general = types.GeneralClientCapabilities(position_encodings=encodings)
        params = types.InitializeParams(types.ClientCapabilities(general=general))
        await self.client.initialize_async(params)
        self.client.initialized(types.InitializedParams())

    def wait(self, make):
        async def run():
            return await asyncio.wait_for(make(), 60)

        return self.loop.run_until_complete(run())

    def send(self, method, params):
        async def run():
            self.published.clear()
            self.client.protocol.notify(method, params)

        self.wait(run)

    def leave(self):
        self.wait(lambda: self.client.shutdown_async(None))
        self.send(types.EXIT, None)
        self.wait(self.client.stop)
        self.loop.close()
        return self.client._server.returncode

    def uri(self, name):
        return name if ":" in name else (self.folder / name).as_uri()

    def type(self, text, name="main.gk"):
        self.version += 1
        if name in self.texts:
            document = types.VersionedTextDocumentIdentifier(self.version, self.uri(name))
            change = [types.TextDocumentContentChangeWholeDocument(text)]
            params = types.DidChangeTextDocumentParams(document, change)
            self.send(types.TEXT_DOCUMENT_DID_CHANGE, params)
        else:
            item = types.TextDocumentItem(self.uri(name), "gk", self.version, text)
            self.send(types.TEXT_DOCUMENT_DID_OPEN, types.DidOpenTextDocumentParams(item))
        self.texts[name] = text, self.version

    def close(self, name):
        del self.texts[name]
        params = types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(self.uri(name)))
        self.send(types.TEXT_DOCUMENT_DID_CLOSE, params)

    def errors(self, name="main.gk"):
        """What the server next says, unasked, about the latest text."""

        async def next_report():
            version = self.texts[name][1]
            while getattr(self.published.get(self.uri(name)), "version", None) != version:
                await asyncio.sleep(0.01)
            return list(self.published[self.uri(name)].diagnostics)

        return self.wait(next_report)

    def ask(self, method, kind, marked, name="main.gk"):
        text = self.texts[name][0]
        *above, start = text[: text.index(marked.replace("|", "")) + marked.index("|")].split("\n")
        position = types.Position(len(above), len(start.encode("utf-16-le")) // 2)
        params = kind(text_document=types.TextDocumentIdentifier(self.uri(name)), position=position)
        return self.wait(lambda: self.client.protocol.send_request_async(method, params))

    def hover(self, marked, name="main.gk"):
        found = self.ask(types.TEXT_DOCUMENT_HOVER, types.HoverParams, marked, name)
        return found and found.contents.value.replace("```gk\n", "").replace("\n```", "")

    def definition(self, marked):
        """The file's name, and the defining line with `|` where the range starts."""
        found = self.ask(types.TEXT_DOCUMENT_DEFINITION, types.DefinitionParams, marked)
        if found is None:
            return None
        path, start = (
            Path(pytest.importorskip("pygls.uris").to_fs_path(found.uri)),
            found.range.start,
        )
        text = self.texts[path.name][0] if path.name in self.texts else path.read_text("utf-8")
        line = text.split("\n")[start.line]
        return f"{path.name}: {(line[: start.character] + '|' + line[start.character :]).strip()}"

    def complete(self, old, new):
        """The choices, in order, at the `|` of `new` once it has replaced `old`."""
        assert old in MAIN
        self.type(MAIN.replace(old, new.replace("|", ""), 1))
        above = MAIN[: MAIN.index(old)]
        items = self.ask(types.TEXT_DOCUMENT_COMPLETION, types.CompletionParams, above + new)
        return {item.label: item.detail for item in sorted(items, key=lambda i: i.sort_text)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    editor = Editor(tmp_path_factory.mktemp("my prôject"))
    yield editor
    assert editor.leave() == 0


@pytest.fixture
def editor(server):
    (server.folder / "util.gk").write_text(UTIL)
    server.type(MAIN)
    yield server
    for name in list(server.texts):
        server.close(name)


def place(error):
    start, end = error.range.start, error.range.end
    return start.line, start.character, end.character


# Errors


def test_errors_follow_the_unsaved_text(editor):
    assert editor.errors() == []
    editor.type(MAIN.replace("w * half", "w * halff").replace("p.second", "p.third"))
    first, second = editor.errors()
    assert first.message == "the name `halff` is not defined\nhelp: did you mean `half`?"
    assert place(first) == (18, 21, 26) and "third" in second.message
    editor.type(MAIN.replace("parallel(n):", "parallel(n"))
    assert [error.message for error in editor.errors()] == ["this `(` is never closed"]
    editor.type(MAIN.replace("\n", "\r\n"))
    assert editor.errors() == []


WIDE = 'kernel f(α: f32):\n    print("😀😀\u2028", α, nope)\n'


def test_positions_count_utf16(editor):
    editor.type(WIDE)
    assert [place(error) for error in editor.errors()] == [(1, 22, 26)]
    assert editor.hover('", |α') == "α: f32"


def test_another_encoding_and_precision(tmp_path):
    editor = Editor(tmp_path, "--stdio", "--precision", "double", encodings=["utf-8"])
    editor.type(WIDE + "kernel g(x: real):\n    y = x\n", "untitled:1")
    assert [place(error) for error in editor.errors("untitled:1")] == [(1, 29, 33)]
    assert editor.hover("|y = x", "untitled:1") == "y: f64"
    assert editor.leave() == 0


def test_errors_in_imports_are_shown_on_the_import(editor):
    (editor.folder / "deep.gk").write_text("const G = nope\n")
    editor.type(f"from deep import G\n{UTIL}", "util.gk")
    (error,) = editor.errors()
    assert place(error) == (0, 5, 9) and error.message.startswith("deep.gk:1: the name `nope`")
    (link,) = error.related_information
    assert link.location.uri == editor.uri("deep.gk") and place(link.location) == (0, 10, 14)

    editor.type(UTIL.replace("weight", "heft"), "util.gk")
    assert "has no `weight`" in editor.errors()[0].message
    editor.close("util.gk")
    assert editor.errors() == []

    (editor.folder / "util.gk").unlink()
    event = types.FileEvent(editor.uri("util.gk"), types.FileChangeType.Deleted)
    editor.send(
        types.WORKSPACE_DID_CHANGE_WATCHED_FILES, types.DidChangeWatchedFilesParams([event])
    )
    assert "there is no module `util`" in editor.errors()[0].message


# Hover


@pytest.mark.parametrize(
    ("marked", "shown"),
    [
        ("|total = 0", "total: f32"),  # which only a later line decides
        ("total| += w", "total: f32"),
        ("w * |half", "half: untyped float = 0.5"),
        ("|inner =", "inner: f64[n - 2, m]"),
        ("|w = force", "w: f32"),
        ("|w = i32", "w: i32"),
        ("|p = Pair", "p: Pair[i32]"),
        ("i32(i) |+ 1", "i32(i) + 1: i32"),
        ("|sum(inner)", "def sum[T]"),
        ("sum(inner|)", "sum(inner): f64"),
        ("bodies[0].|at", "bodies[0].at: f32[3]"),
        ("|out[i] = w", "out: mut f32[n]"),
        ("parallel(|n)", "n: int"),
        ("|force(bodies", "def weight(b: Body, g: f32 = 9.81) -> f32\nThe force on a body."),
        ("|g=gain", "g: f32 = 9.81"),
        ("g=|gain", "uniform gain: real = 2"),
        (": |Body[n]", "struct Body:\n    at: f32[3]\n    mass: f32 = 1\nA point mass."),
        ("from |util", "module util\nShared shapes."),
        ("|sqrt(", "def sqrt(x)"),
        ("|parallel(n)", "def parallel(*bounds, threads=None)\nA loop over"),
        ("gain: |real", "type real = f32"),
        ("|scaled = x", "scaled: f32[x.shape[0]]\nWith `T = f32`"),
        ("|low = x", "low: i32\nWith `T = i32`"),
    ],
)
def test_hover(editor, marked, shown):
    assert editor.hover(marked).startswith(shown)


def test_hover_on_a_generic_helper_gives_the_types_it_is_called_with(editor):
    editor.type(MAIN + "kernel both(a: u8, b: i16) -> int:\n    return mask(a) + mask(b)\n")
    assert editor.hover("|low = x") == "low: u8 | i16"


def test_the_rest_works_while_a_line_is_broken(editor):
    editor.type(MAIN.replace("w * half", "w * (half +").replace("const TILE = 16", "const TILE ="))
    assert editor.hover("|inner =") == "inner: f64[n - 2, m]"
    assert editor.hover("(|half +") == "half: untyped float = 0.5"
    assert editor.definition("total += |w") == "main.gk: |w = force(bodies[i], g=gain)"
    assert editor.hover("Weighs |every") is None


# Definitions and symbols


@pytest.mark.parametrize(
    ("marked", "found"),
    [
        ("return |total", "main.gk: |total = 0"),
        ("Pair(|w,", "main.gk: |w = i32(i) + 1"),
        ("i32(|i)", "main.gk: for |i in parallel(TILE):"),
        ("|u[1:-1", "main.gk: kernel pull(bodies: Body[n], |u:"),
        ("parallel(|n)", "main.gk: kernel pull(bodies: Body[|n]"),
        ("by: |T", "main.gk: kernel scale[|T]"),
        ("parallel(|TILE", "main.gk: const |TILE"),
        ("p.|second", "main.gk: |second: T"),
        ("].|at[1]", "util.gk: |at: f32[3]"),
        ("|force(bodies", "util.gk: def |weight"),
        ("|g=gain", "util.gk: def weight(b: Body, |g:"),
        ("import |Body", "util.gk: struct |Body"),
        ("from |util", 'util.gk: |"""Shared'),
        ("import |philox", "random.gk: def |philox"),
        ("sum|(inner)", "reduce.gk: def |sum"),
    ],
)
def test_definition(editor, marked, found):
    assert editor.definition(marked).startswith(found)


def test_a_built_in_has_no_definition(editor):
    assert editor.definition("|sqrt(") is None


def test_symbols(editor):
    editor.type(MAIN.replace("total += w", "total += ("))
    params = types.DocumentSymbolParams(types.TextDocumentIdentifier(editor.uri("main.gk")))
    found = editor.wait(lambda: editor.client.text_document_document_symbol_async(params))
    assert [(s.name, s.kind.name, s.range.start.line, s.range.end.line) for s in found] == [
        ("TILE", "Constant", 3, 3),
        ("gain", "Variable", 4, 4),
        ("Pair", "Struct", 6, 8),
        ("pull", "Function", 10, 23),
        ("scale", "Function", 25, 27),
        ("mask", "Function", 29, 31),
    ]
    assert [field.name for field in found[2].children] == ["first", "second"]


# Completion


def test_names_in_scope_come_first(editor):
    found = editor.complete("out[i] = p.second", "out[i] = max(ha|")
    names = [
        "bodies",
        "u",
        "out",
        "n",
        "m",
        "total",
        "half",
        "inner",
        "i",
        "w",
        "p",
        "Body",
        "force",
    ]
    assert list(found)[: len(names)] == names
    assert found["w"] == "w: i32" and found["force"].startswith("def weight(")
    assert {"sqrt", "sum", "parallel", "f32", "real", "TILE", "gain", "and"} <= set(found)
    assert not {"scaled", "by", "T"} & set(found) and not any(name[0] == "_" for name in found)


def test_indentation_decides_what_is_in_scope(editor):
    line = "out[i] = p.second\n"
    assert {"p", "i", "for"} <= set(editor.complete(line, f"{line}        |\n"))
    assert not {"p", "i", "w"} & set(editor.complete(line, f"{line}    |\n"))
    assert "p" not in editor.complete("total += w", "|")


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("p.second", "p.|", "first second"),
        ("p.second", "max(nope, (p.fi|", "first second"),
        ("total += w", "if bodies[min(i, 3)].|", "at mass"),
        ("total += w", "total += max(w,\n  bodies[i].|)", "at mass"),
        ("for i in parallel(n):", "for i in parallel(u.|", "shape ndim size dtype T mT"),
        ("half = 0.5", "half = bodies.|", "at mass shape ndim size dtype T mT"),
        ("half = 0.5", "half = iinfo(i8).|", "bits min max dtype"),
        ("scaled = x * by", "scaled = Pair(by, by).|", "first second"),
        ("half = 0.5", "half = 0.|", ""),
        ("half = 0.5", "half = 0.5  # see u.|", ""),
        ("Weighs everything", "Weighs u.|", ""),
        ("from util import Body, weight as force", "from |", "std util"),
        ("from util import Body, weight as force", "from util import Body, |", "Body weight"),
        ("from util import Body, weight as force", "from util import (\n    |", "Body weight"),
        ("from util import Body, weight as force", "from util |", "import"),
        ("const TILE = 16", "ker|", "kernel def struct const uniform from"),
    ],
)
def test_completion(editor, old, new, names):
    (editor.folder / "deep.gk").unlink(missing_ok=True)
    assert list(editor.complete(old, new)) == names.split()


def test_completion_of_types_and_the_standard_library(editor):
    found = set(editor.complete("def mask[T](x: T):", "def mask[T](x: |"))
    assert {"f32", "real", "Body", "Pair", "mut", "const"} <= found and "sqrt" not in found
    assert {"random", "lif"} <= set(editor.complete("std.random import philox", "std.|"))
    assert "philox" in editor.complete("import philox", "import |")


def test_every_stage_of_typing_a_file_gets_answers(editor):
    text = (harness.ROOT / "examples" / "heat.gk").read_text()
    for length in range(1, len(text), 23):
        editor.type(text[:length])
        marked = text[:length] + "|"
        editor.hover(marked)
        assert (
            editor.ask(types.TEXT_DOCUMENT_COMPLETION, types.CompletionParams, marked) is not None
        )
        if "change = 0.0\n" in marked:
            assert editor.hover("|c = p.alpha") == "c: f32"


def test_without_pygls():
    script = "import sys, gk.cli\nsys.modules['pygls'] = None\nsys.exit(gk.cli.main(['lsp']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "gk: error: the language server needs pygls: `pip install 'gk[lsp]'`\n"
