"""Other libraries' loaders and streams, and trainers' containers, as items of a state."""
