"""Report the errors in files."""

from __future__ import annotations

import argparse
import json

from ..dsl.errors import CompileError, Diagnostic
from .options import add_compile_options, load_program
from .report import CommandError, describe, report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the errors as a JSON list")
    add_compile_options(parser)


def run(args: argparse.Namespace) -> int:
    records: list[dict[str, object]] = []
    for file in args.files:
        try:
            load_program(file, args)
        except (CompileError, CommandError, OSError) as error:
            if isinstance(error, CompileError):
                records += map(_record, error.diagnostics)
            else:
                place = dict.fromkeys(["line", "column", "end_line", "end_column"])
                text = {"message": describe(error), "help": None, "notes": ()}
                records.append({"file": file, **place, **text})
            if not args.json:
                report(error)
    if args.json:
        print(json.dumps(records, indent=2))
    return 1 if records else 0


def _record(diagnostic: Diagnostic) -> dict[str, object]:
    span = diagnostic.span
    return {
        "file": span.source.name,
        "line": span.line,
        "column": span.column,
        "end_line": span.end_line,
        "end_column": span.end_column,
        "message": diagnostic.message,
        "help": diagnostic.help,
        "notes": diagnostic.notes,
    }
