"""Pickle files: those that relume writes, and those of other programs."""
