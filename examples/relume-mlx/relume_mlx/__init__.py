"""MLX for relume: put modules, optimizers and arrays in a state, and save it."""
