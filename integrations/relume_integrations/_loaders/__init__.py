"""The data loaders and streams of other libraries, as items of a state."""
