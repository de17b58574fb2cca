"""Colours in Pygments and TextMate, and the manual's set-up for Neovim.

The TextMate test needs `npm install` in editors/vscode, and the Neovim test needs `nvim`.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from gk.cli.highlight import GkLexer
from gk.dsl.types import SCALARS
from harness import ROOT
from pygments import token

EXTENSION = ROOT / "editors" / "vscode"
SAMPLE = f'''from std.random import normal as draw
const TILE = 0x1f
uniform gain: real = 1.5e-3

struct Päir[T]:
    """Two of a kind,
    for "any" kernel # or other."""
    types: ({", ".join(SCALARS)})

@reduction(identity=None)
kernel scale(x: mut f32[n], axis: const = 2j):  # a "remark"
    struct = kernel.real + mut * x1
    for i in parallel(n):
        if not x[i] < .5:
            print('it\\'s', x[:uniform], inf)
'''
# A text, which of its occurrences, its Pygments token, and its TextMate scope.
EXPECTED = [
    ("from", 0, token.Keyword, "keyword.control"),
    ("std.random", 0, token.Name.Namespace, "entity.name.namespace"),
    ("const", 0, token.Keyword, "storage.type"),
    ("const", 1, token.Keyword, "storage.modifier"),
    ("uniform", 0, token.Keyword, "storage.type"),
    ("struct", 0, token.Keyword, "storage.type"),
    ("Päir", 0, token.Name.Class, "entity.name.type"),
    ("kernel", 0, token.String, "string"),
    ("# or other", 0, token.String, "string"),
    ("@reduction", 0, token.Name.Decorator, "entity.name.function.decorator"),
    ("kernel", 1, token.Keyword, "storage.type"),
    ("scale", 0, token.Name.Function, "entity.name.function"),
    ("mut", 0, token.Keyword, "storage.modifier"),
    ('# a "remark"', 0, token.Comment, "comment"),
    ("parallel", 0, token.Name.Builtin, "support.function"),
    ("not", 0, token.Operator.Word, "keyword.operator"),
    *((number, 0, token.Number, "constant.numeric") for number in ("0x1f", "1.5e-3", "2j")),
    (".5", 1, token.Number, "constant.numeric"),
    *((name, 0, token.Keyword.Type, "support.type") for name in (*SCALARS, "real")),
    # Elsewhere these are plain names.
    ("real", 1, token.Name, "variable.other.property"),
    *((word, k, token.Name, "source.gk") for word, k in [("struct", 1), ("kernel", 2), ("mut", 1)]),
    ("uniform", 1, token.Name, "source.gk"),
    ("x1", 1, token.Name, "source.gk"),
]


def kinds_of(text, occurrence, by_character):
    found = list(re.finditer(re.escape(text), SAMPLE))[occurrence]
    return set(by_character[found.start() : found.end()])


def test_pygments():
    by_character = [kind for kind, text in GkLexer().get_tokens(SAMPLE) for _ in text]
    for text, occurrence, expected, _ in EXPECTED:
        (kind,) = kinds_of(text, occurrence, by_character)
        assert kind is expected or (kind in expected and expected is not token.Name), text


def test_pygments_reads_every_file_of_the_project():
    paths = [*ROOT.glob("stdlib/*.gk"), *ROOT.glob("examples/*.gk")]
    assert len(paths) > 10
    for path in paths:
        tokens = list(GkLexer().get_tokens(path.read_text(encoding="utf-8")))
        assert [text for kind, text in tokens if kind is token.Error] == [], path


def test_the_lexer_is_cheap_to_import():
    script = "import sys, gk.cli.highlight; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


TOKENISE = """
const fs = require("fs");
const textmate = require("vscode-textmate"), regex = require("vscode-oniguruma");
const wasm = fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm"));
const { scopeName, path } = require("./package.json").contributes.grammars[0];
new textmate.Registry({
  onigLib: regex.loadWASM(wasm).then(() => regex),
  loadGrammar: async () => JSON.parse(fs.readFileSync(path, "utf8")),
}).loadGrammar(scopeName).then((grammar) => {
  let state = textmate.INITIAL;
  const scopes = fs.readFileSync(0, "utf8").split("\\n").flatMap((line) => {
    const { tokens, ruleStack } = grammar.tokenizeLine(line, state);
    state = ruleStack;
    const at = (k) => tokens.findLast((token) => token.startIndex <= k).scopes.at(-1);
    return Array.from({ length: line.length + 1 }, (_, k) => at(k));
  });
  console.log(JSON.stringify(scopes));
});
"""


def test_textmate():
    probe = ["node", "-e", "require('vscode-textmate')"]
    if not shutil.which("node") or subprocess.call(probe, cwd=EXTENSION, stderr=subprocess.DEVNULL):
        pytest.skip("needs `npm install` in editors/vscode")
    command = ["node", "-e", TOKENISE]
    by_character = json.loads(
        subprocess.check_output(command, input=SAMPLE.encode(), cwd=EXTENSION)
    )
    for text, occurrence, _, expected in EXPECTED:
        (scope,) = kinds_of(text, occurrence, by_character)
        assert scope.startswith(expected), (text, scope)


IN_NEOVIM = """
vim.wait(60000, function() return #vim.diagnostic.get(0) > 0 end)
local place = { position = { line = 1, character = 4 } }
place.textDocument = { uri = vim.uri_from_bufnr(0) }
local _, hover = next(vim.lsp.buf_request_sync(0, "textDocument/hover", place, 60000))
local function colour(line, column)
  return vim.fn.synIDattr(vim.fn.synIDtrans(vim.fn.synID(line, column, 1)), "name")
end
io.stdout:write(vim.json.encode({
  vim.diagnostic.get(0)[1].message, hover.result.contents.value, colour(1, 1), colour(2, 13),
  vim.bo.indentexpr ~= "",
}))
"""


@pytest.mark.skipif(not shutil.which("nvim"), reason="no Neovim")
def test_the_manuals_lines_for_neovim(tmp_path):
    pytest.importorskip("pygls")
    manual = (ROOT / "docs" / "editors.md").read_text(encoding="utf-8")
    (tmp_path / "init.lua").write_text(re.search(r"```lua\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "ask.lua").write_text(IN_NEOVIM)
    (tmp_path / "f.gk").write_text("kernel f(x: u8):\n    y = x + 1\n    z = nope\n")
    (tmp_path / "gk").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m gk "$@"\n')
    (tmp_path / "gk").chmod(0o755)
    private = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "DATA", "STATE")}
    env = os.environ | private | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["nvim", "--headless", "-n", "-u", "init.lua", "f.gk", "+luafile ask.lua", "+qa!"]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=150
    )
    assert done.stderr == ""
    message, *rest = json.loads(done.stdout)
    assert message.startswith("the name `nope` is not defined")
    assert rest == ["```gk\ny: u8\n```", "Statement", "Constant", True]
