"""Part of relume."""
