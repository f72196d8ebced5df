"""Describes `Pickled` to the core."""
