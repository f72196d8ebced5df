"""A relume backend."""
