"""Copies a checkpoint or a run byte for byte, so that a kill leaves only work to go on from."""
