"""Describes the live objects of JAX, Flax and optax to the core."""
