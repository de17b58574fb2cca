"""The Language Server Protocol: documents, positions and messages."""

from __future__ import annotations

import asyncio
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls import uris
from pygls.lsp.server import LanguageServer

from ...dsl import syntax
from ...dsl.errors import Diagnostic
from ...dsl.signature import Options
from ...dsl.span import Span
from . import completion, meaning, scopes, wording
from .analysis import Analysis

_PAUSE = 0.15  # seconds without a change before a file is checked
_IMPORTS_A_FILE = re.compile(r"^from\s+(?!std\.)", re.MULTILINE)
_SYMBOLS = {
    syntax.Definition: types.SymbolKind.Function,
    syntax.Struct: types.SymbolKind.Struct,
    syntax.Constant: types.SymbolKind.Constant,
    syntax.Uniform: types.SymbolKind.Variable,
}


def _path(uri: str) -> Path | None:
    path = uris.to_fs_path(uri) if uri.startswith("file:") else None
    return Path(path) if path else None


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


def _version() -> str:
    try:
        return metadata.version("gk")
    except metadata.PackageNotFoundError:
        return "unknown"


class Server(LanguageServer):
    def __init__(self, options: Options) -> None:
        # Ask for whole texts, not edits. pygls applies edits with Python's idea of a line end,
        # which differs from the editor's.
        super().__init__("gk", _version(), types.TextDocumentSyncKind.Full)
        self.options, self.was_shut_down = options, False
        self._analyses: dict[str, Analysis] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def analyse(self, uri: str, text: str) -> Analysis:
        documents = self.workspace.text_documents.values()
        unsaved = {path: each.source for each in documents if (path := _path(each.uri))}
        return Analysis(text, _path(uri), unsaved, self.options)

    def analysis(self, uri: str) -> Analysis:
        if uri not in self._analyses:
            self._analyses[uri] = self.analyse(uri, self.workspace.get_text_document(uri).source)
        return self._analyses[uri]

    def changed(self, uri: str | None) -> None:
        """Schedules a check of this document, and of those that may import it."""
        self._analyses.clear()
        for document in self.workspace.text_documents.values():
            if document.uri == uri or _IMPORTS_A_FILE.search(document.source):
                self.cancel(document.uri)
                timer = asyncio.get_running_loop().call_later(_PAUSE, self._publish, document.uri)
                self._timers[document.uri] = timer

    def cancel(self, uri: str) -> None:
        if timer := self._timers.pop(uri, None):
            timer.cancel()

    def _publish(self, uri: str) -> None:
        analysis, version = self.analysis(uri), self.workspace.get_text_document(uri).version
        found = [self._diagnostic(uri, analysis, error) for error in analysis.errors]
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found, version))

    def _diagnostic(self, uri: str, analysis: Analysis, error: Diagnostic) -> types.Diagnostic:
        """An error in an imported file is shown on the import, with a link to its own line."""
        lines = [error.message, *(f"note: {note}" for note in error.notes)]
        lines += [f"help: {error.help}"] if error.help else []
        span, related = error.span, None
        if span.source.name != analysis.written.name:
            related = [types.DiagnosticRelatedInformation(self.location(uri, span), error.message)]
            span, lines[0] = analysis.import_of(span.source), f"{span}: {error.message}"
        return types.Diagnostic(
            self.range(span),
            "\n".join(lines),
            types.DiagnosticSeverity.Error,
            source="gk",
            related_information=related,
        )

    def range(self, span: Span) -> types.Range:
        def position(line: int, column: int) -> types.Position:
            text = "".join(span.source.lines[line - 1 : line])[: column - 1]
            return types.Position(line - 1, self.workspace.position_codec.client_num_units(text))

        return types.Range(
            position(span.line, span.column), position(span.end_line, span.end_column)
        )

    def location(self, uri: str, span: Span) -> types.Location:
        """A span as a location. One in the asking document keeps `uri` as the editor spelt it."""
        path = Path(span.source.path)
        elsewhere = span.source.path and path != _path(uri)
        return types.Location(path.as_uri() if elsewhere else uri, self.range(span))

    def cursor(self, uri: str, position: types.Position) -> tuple[Analysis, int, int]:
        """The document's analysis, and the position as a line and a character, counted from 1."""
        analysis, units, column = self.analysis(uri), 0, 1
        for character in "".join(analysis.written.lines[position.line : position.line + 1]):
            units += self.workspace.position_codec.client_num_units(character)
            column += units <= position.character
        return analysis, position.line + 1, column

    def symbol(self, node: syntax.Declaration) -> types.DocumentSymbol:
        source, last = node.span.source, scopes.last_line(node)
        first = min(part.span.line for part in syntax.walk(node))
        whole = self.range(Span(source, first, 1, last, len(source.lines[last - 1]) + 1))
        fields = [
            types.DocumentSymbol(
                field.name,
                types.SymbolKind.Field,
                self.range(field.span),
                self.range(field.span),
                field.annotation.text,
            )
            for field in (node.fields if isinstance(node, syntax.Struct) else ())
        ]
        kind, name = _SYMBOLS[type(node)], self.range(node.span)
        detail = wording.heading(node)
        return types.DocumentSymbol(node.name, kind, whole, name, detail, children=fields or None)


def serve(options: Options) -> int:
    """Answers on standard input and output until the editor leaves. Gives the exit status."""
    server = Server(options)

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def changed(params: Any) -> None:
        server.changed(params.text_document.uri)

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def changed_on_disk(params: types.DidChangeWatchedFilesParams) -> None:
        server.changed(None)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        uri = params.text_document.uri
        server.cancel(uri)
        server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        server.changed(None)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        found = meaning.at(*server.cursor(params.text_document.uri, params.position))
        if found is None:
            return None
        text = f"```gk\n{found.code}\n```" + (f"\n{found.doc}" if found.doc else "")
        return types.Hover(_markdown(text), server.range(found.span))

    @server.feature(types.TEXT_DOCUMENT_DEFINITION)
    def definition(params: types.DefinitionParams) -> types.Location | None:
        uri = params.text_document.uri
        found = meaning.at(*server.cursor(uri, params.position), caret=True)
        return server.location(uri, found.defined) if found and found.defined else None

    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(["."]))
    def complete(params: types.CompletionParams) -> list[types.CompletionItem]:
        uri = params.text_document.uri
        cursor = server.cursor(uri, params.position)
        return [
            types.CompletionItem(
                choice.label,
                kind=types.CompletionItemKind[choice.kind],
                detail=choice.detail,
                documentation=_markdown(choice.doc) if choice.doc else None,
                sort_text=f"{k:05}",
            )
            for k, choice in enumerate(
                completion.choices(*cursor, lambda text: server.analyse(uri, text))
            )
        ]

    @server.feature(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL)
    def symbols(params: types.DocumentSymbolParams) -> list[types.DocumentSymbol]:
        declarations = server.analysis(params.text_document.uri).file.declarations
        return [server.symbol(node) for node in declarations if type(node) in _SYMBOLS]

    @server.feature(types.SHUTDOWN)
    def shut_down(params: None) -> None:
        server.was_shut_down = True

    server.start_io()
    return 0 if server.was_shut_down else 1
