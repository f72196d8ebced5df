"""The pickle format. `specs` declares it."""
