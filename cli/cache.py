"""Show or clear the cache of compiled kernels."""

from __future__ import annotations

import argparse

from ..runtime import cache
from .report import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"])


def run(args: argparse.Namespace) -> int:
    folder = cache.folder()
    if folder is None:
        where = cache.location() or "the home folder"
        print(f"There is no cache: {where} cannot be used. Set GK_CACHE_DIR to a folder of yours.")
        return 0
    sizes = cache.entries()
    count, size = len(sizes), sum(sizes.values())
    summary = f"{count} {'entry' if count == 1 else 'entries'}, {size / 2**20:.1f} MiB"
    if args.action == "info":
        print(f"{folder}\n{summary} of at most {cache.LIMIT / 2**20:.0f} MiB")
        return 0
    cache.trim(0)
    if left := sizes.keys() & cache.entries().keys():
        raise CommandError(f"{len(left)} of the entries in {folder} could not be removed")
    print(f"Removed {summary} from {folder}")
    return 0
