"""Passing a def of one loaded program, the guest, to a kernel of another, the host."""

from __future__ import annotations

from collections.abc import Mapping

from .checker.modules import Loader
from .program import Program, elaborating
from .signature import Options
from .span import Source, Span


def admit(
    host: Program, text: Source, options: Options, files: Mapping[str, str], prefix: str
) -> None:
    """Lets `host` take `DefRef(prefix + name)` for each def in `text`. `prefix` ends in a colon.

    The guest's files are read again as further modules of the host, with the guest's own
    `constants=`. Each def then finds its names in its own module, as an imported def does. The keys
    of the guest's uniforms start with `prefix`, so they cannot clash with the host's.
    """
    outer = host.loader
    with elaborating(outer, Span(text, 1, 1, 1, 1)):
        loader = Loader(options, outer.library, outer.cache_dir, None, files)
        loader.prefix, loader.world = prefix, outer.world
        names = loader.add(text).names
        loader.overrides = {names[name]: value for name, value in options.constants.items()}
