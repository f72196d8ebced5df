"""Measures the arrays of one checkpoint, or of each step of a run."""
