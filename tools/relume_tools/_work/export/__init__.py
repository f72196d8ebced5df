"""Finds the weights for inference in a training state, and writes them in shards."""
