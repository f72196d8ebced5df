"""A run writes what has not changed once, and later steps take that file."""
