"""Backends with one deliberate fault each, and the sound toys that they derive from."""

from broken_backends import archives, formats, frameworks, groups, plugins, trainings
from broken_backends.catalogue import FAULTS, PLUGINS, install

__all__ = [
    "FAULTS",
    "PLUGINS",
    "archives",
    "formats",
    "frameworks",
    "groups",
    "install",
    "plugins",
    "trainings",
]
