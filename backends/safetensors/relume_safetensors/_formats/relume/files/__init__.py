"""The `files` of a save, which stand in the checkpoint's folder under their own names."""
