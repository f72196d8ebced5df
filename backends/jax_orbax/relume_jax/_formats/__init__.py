"""The formats of Orbax and Flax, and how to tell them without importing either."""

FORMATS = ()
