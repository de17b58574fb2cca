"""Another program's defs as `const` arguments."""

from __future__ import annotations

from .checker.modules import Loader
from .program import Program, elaborating
from .span import Span
from .syntax import source


def admit(host: Program, guest: Program, prefix: str) -> None:
    """Lets `host` find each of the defs of `guest`, under its name with `prefix` in front.

    The guest's files are read again, with its own constants, into a loader that shares only the
    host's struct types. The keys of its uniforms start with `prefix`, so they stay its own too.
    """
    outer = host._loader
    text = source.from_text(guest.text, guest.name, guest.path)
    with elaborating(outer, Span(text, 1, 1, 1, 1)):
        loader = Loader(guest.options, outer.library, outer.cache_dir, None, guest.files)
        loader.prefix, loader.world = prefix, outer.world
        names = loader.add(text).names
        loader.overrides = {names[name]: value for name, value in guest.options.constants.items()}
        outer.guests |= {prefix + name: names[name] for name in guest.defs}
