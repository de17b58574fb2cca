"""Another program's defs as `const` arguments."""

from __future__ import annotations

from .checker.modules import World
from .program import Program, elaborating
from .span import Span
from .syntax import source


def admit(host: Program, guest: Program, prefix: str) -> None:
    """Lets `host` find each of the defs of `guest`, under its name with `prefix` in front.

    The guest's files are read again, with its own constants, into a world that shares only the
    host's struct types. The keys of its uniforms start with `prefix`, so they stay its own too.
    """
    outer = host._world
    text = source.from_text(guest.text, guest.name, guest.path)
    with elaborating(outer, Span(text, 1, 1, 1, 1)):
        world = World(guest.options, outer.library, outer.cache_dir, None, guest.files)
        world.prefix, world.real, world.structs = prefix, outer.real, outer.structs
        names = world.add(text).names
        world.overrides = {names[name]: value for name, value in guest.options.constants.items()}
        outer.guests |= {prefix + name: names[name] for name in guest.defs}
