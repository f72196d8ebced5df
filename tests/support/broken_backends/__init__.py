"""Backends with one deliberate fault each, and the sound toys that they derive from."""

from broken_backends import formats, frameworks, groups, plugins
from broken_backends.catalogue import FAULTS, PLUGINS, install

__all__ = ["FAULTS", "PLUGINS", "formats", "frameworks", "groups", "install", "plugins"]
