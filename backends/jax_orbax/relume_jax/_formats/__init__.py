"""The files of Orbax and Flax. `specs` declares them, and imports neither library."""
