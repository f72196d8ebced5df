"""The file formats of torch: `specs` declares them, and each has a package of its own name."""
