"""What `Leaf.variant` says of a JAX array."""

WEAK = "weak"
KEY = "key:"
"""The variant of a typed key is this, and then the name of its algorithm."""
