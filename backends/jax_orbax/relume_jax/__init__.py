"""relume's backend for JAX, Flax, optax and Orbax. It has no names to import: it just works."""
