"""Orbax folders: those that relume writes, and those that Orbax wrote by itself."""
