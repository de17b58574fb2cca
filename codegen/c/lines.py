"""`#line` directives, by which profilers and debuggers show the lines of `.gk` files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from ...dsl.span import Source, Span

Line = tuple[str, Span | None]

# What tools call the code that comes from no line of the user's.
GENERATED = "<gk>"
_LONGEST_NAME = 1000
_DIRECTIVE = re.compile(r"^#line .*\n", re.MULTILINE)


def file_name(source: Source) -> str:
    """The source's name, in a form that is safe between the quotes of a `#line`.

    C's escapes will not do. NVRTC undoes them and writes the name into PTX as it is, where a quote
    is a syntax error and a byte outside ASCII is garbled. So such characters are escaped as in a
    URL. A slash at the end is escaped too, since NVRTC crashes on a name such as `./`.
    """
    name = (source.path or source.name or "<source>")[-_LONGEST_NAME:]
    spelt = quote(name, safe="/ !#$&'()+,:;<=>@[]^{}", errors="backslashreplace")
    return re.sub("/$", "%2F", spelt)


def with_directives(lines: Iterable[Line]) -> Iterator[str]:
    """A function's lines, with a `#line` wherever the numbering must jump to match a span."""
    source, expected = None, 0
    for text, span in lines:
        if span and not text.lstrip().startswith(("//", "#")):
            if span.source is not source:
                yield f'#line {span.line} "{file_name(span.source)}"'
            elif span.line != expected:
                yield f"#line {span.line}"
            source, expected = span.source, span.line
        yield text
        expected += 1 + text.count("\n")


def join(sections: Iterable[str]) -> str:
    """Joins a file's sections. One without directives gets its true line numbers."""
    parts: list[str] = []
    number, numbered = 1, True
    for section in sections:
        after_numbered, numbered = numbered, bool(_DIRECTIVE.search(section))
        if after_numbered and not numbered:
            section = f'#line {number + 1} "{GENERATED}"\n{section}'
        parts.append(section)
        number += section.count("\n") + 2
    return "\n\n".join(parts) + "\n"


def without_directives(source: str) -> str:
    return _DIRECTIVE.sub("", source)
