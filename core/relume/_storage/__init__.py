"""Disks and object stores, behind `Location`."""
