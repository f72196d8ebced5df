"""NumPy's files. They are in this backend because an array of objects in them is a pickle."""
