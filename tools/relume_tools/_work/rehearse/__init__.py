"""Proves that a user's own training resumes exactly: from two functions, or from a script."""
