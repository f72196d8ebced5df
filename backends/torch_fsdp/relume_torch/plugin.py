"""Declares the roles of this backend."""
