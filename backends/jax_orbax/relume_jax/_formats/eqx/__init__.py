"""The files of `equinox.tree_serialise_leaves`: the leaves of a tree, with no names."""
