"""Checkpoints as they are stored: what a format implements, and what all formats share."""
