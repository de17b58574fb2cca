"""Passing a def of one loaded program, the guest, to a kernel of another, the host."""

from __future__ import annotations

from .checker.modules import Loader
from .program import Program, elaborating
from .span import Span
from .syntax import source


def admit(host: Program, guest: Program, prefix: str) -> None:
    """Lets `host` take `DefRef(prefix + name)` for each def of `guest`. `prefix` ends in a colon.

    The guest's files are read again as further modules of the host, with the guest's own
    `constants=`. Each def then finds its names in its own module, as an imported def does. The keys
    of the guest's uniforms start with `prefix`, so they cannot clash with the host's.
    """
    outer = host.loader
    text = source.from_text(guest.text, guest.name, guest.path)
    with elaborating(outer, Span(text, 1, 1, 1, 1)):
        loader = Loader(guest.options, outer.library, outer.cache_dir, None, guest.files)
        loader.prefix, loader.world = prefix, outer.world
        names = loader.add(text).names
        loader.overrides = {names[name]: value for name, value in guest.options.constants.items()}
