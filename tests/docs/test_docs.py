"""Runs the examples in the manual, and follows its links.

Each page runs from the top, in one namespace and a new folder that holds a copy of `examples/`.

    ```python    Is run. A page's `ipython` blocks are run apart, as the cells of a notebook.
    ```gk        Is checked. If its first line is `# NAME.gk`, it is saved under that name.
                 A block with no language counts as `gk` if it declares something.
    ```sh        Its `gk` commands are run.
    ```output    What the last block printed. `...` stands for anything.

A comment on the line before a block changes this:

    <!-- needs: gpu, torch -->    It runs only with these: `gpu`, `cuda`, or a Python package.
                                  Without them, the rest of the page must do without the block.
    <!-- fails -->                The file has errors, or the commands exit with 1.
    <!-- not run: the reason -->  Python is only parsed.
"""

import ast
import doctest
import importlib.util
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import gk
import pytest
from gk.cli import main
from harness import ROOT

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
FENCE = re.compile(
    r"^(?:<!-- ([^\n]*) -->\n+)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL
)
DECLARES = re.compile(r"^(kernel|def|struct) \w+[(\[:]", re.MULTILINE)

NOTEBOOK = """
import sys, IPython
shell = IPython.InteractiveShell(ipython_dir=".")
for cell in sys.argv[1:]:
    shell.run_cell(cell).raise_error()
"""


class Block(NamedTuple):
    language: str
    text: str
    line: int
    mark: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        body = re.sub(f"(?m)^{found[2]}", "", found[4])
        language = found[3] or ("gk" if DECLARES.search(body) else "")
        yield Block(language, body, text.count("\n", 0, found.start(4)) + 1, found[1] or "")


def is_here(need, device):
    if need in ("gpu", "cuda"):
        return device.is_gpu and (need == "gpu" or device.backend == "cuda")
    return importlib.util.find_spec(need) is not None


def run_gk(block):
    named = re.match(r"# ([\w.]+\.gk)\n", block.text)
    path = Path(named[1] if named else "unnamed.gk")
    path.write_text(block.text, encoding="utf-8")
    if block.mark == "fails":
        with pytest.raises(gk.CompileError):
            gk.load(path)
    else:
        gk.load(path)


def run_commands(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        if line.startswith("gk "):
            words = shlex.split(line, comments=True)
            assert main(words[1:]) == (block.mark == "fails"), line


def run_page(page, device, capture):
    namespace, printed, cells = {"__name__": "__main__"}, None, []
    for block in blocks(page):
        where = f"{page.name}:{block.line}"
        assert re.fullmatch(r"|fails|(needs|not run): .+", block.mark), f"{where}: {block.mark}?"
        # Each line keeps its number, so a traceback shows the page.
        code = "\n" * (block.line - 1) + block.text
        if block.language == "output":
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            same = printed is None or doctest.OutputChecker().check_output(
                block.text, printed, flags
            )
            assert same, f"{where}: the example printed\n{printed}"
            continue
        needs = re.findall(r"[\w.]+", block.mark)[1:] if block.mark.startswith("needs") else []
        if block.mark.startswith("not run") or not all(is_here(n, device) for n in needs):
            if block.language == "python":
                ast.parse(code, page)
            printed = None
            continue
        if block.language in ("python", "ipython"):
            assert "://" not in block.text, f"{where}: mark an example with an address `not run`"
        capture.readouterr()
        if block.language == "python":
            exec(compile(code, page, "exec"), namespace)
        elif block.language == "ipython":
            cells.append(block.text)
        elif block.language == "gk":
            run_gk(block)
        elif block.language == "sh":
            run_commands(block)
        device.synchronize()
        printed = "".join(capture.readouterr())
    if cells and importlib.util.find_spec("IPython"):
        # In a process of its own, since IPython takes over `__main__`.
        subprocess.run([sys.executable, "-c", NOTEBOOK, *cells], check=True, timeout=300)


@pytest.fixture
def default_device(tmp_path, monkeypatch):
    """The default device, in a new working folder that holds a copy of `examples/`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    return gk.device()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples(page, default_device, capfd):
    run_page(page, default_device, capfd)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nprint(1 + 1)\n```\n\n```output\n3\n```\n", AssertionError),
        ("<!-- needs: numpy -->\n```python\nundefined\n```\n", NameError),
        ("- A list\n\n  ```\n  kernel f(x: nope):\n      pass\n  ```\n", gk.CompileError),
        ("```sh\ngk check missing.gk\n```\n", AssertionError),
        ("```python\naddress = 'scheme://place'\n```\n", AssertionError),
        ("<!-- need: gpu -->\n```python\npass\n```\n", AssertionError),
    ],
)
def test_a_wrong_example_is_caught(text, error, default_device, capfd):
    Path("page.md").write_text(text)
    with pytest.raises(error):
        run_page(Path("page.md"), default_device, capfd)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    found = re.findall(r'\]\(([^)\s]+)\)|(?:src|srcset|href)="([^"]+)"', text)
    return [unquote(link) for pair in found if not re.match(r"\w+:", link := "".join(pair))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), f"{page.name} links to {link}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {link}"


def test_the_readme_leads_to_every_page():
    linked = {(ROOT / link.partition("#")[0]).resolve() for link in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_the_chart_shows_the_table():
    drawn = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["chart"]()
    assert (ROOT / "docs" / "speed.svg").read_text(encoding="utf-8") == drawn
