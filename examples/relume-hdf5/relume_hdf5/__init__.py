"""HDF5 checkpoints for relume: `relume.save("run.hdf5", state)`."""
