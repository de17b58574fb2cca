"""Serve an editor, by the Language Server Protocol."""

from __future__ import annotations

import argparse

from ..dsl.signature import Options, Precision
from .options import add_mode
from .report import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    add_mode(parser, "--precision", Precision)
    parser.add_argument("--stdio", action="store_true", help="the default; some editors pass it")


def run(args: argparse.Namespace) -> int:
    try:
        from .server.protocol import serve
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in ("pygls", "lsprotocol"):
            raise
        raise CommandError("the language server needs pygls: `pip install 'gk[lsp]'`") from None
    return serve(Options(args.precision))
