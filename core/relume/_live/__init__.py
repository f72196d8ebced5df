"""Live objects as a tree of nodes, which saving and restoring both work on."""
