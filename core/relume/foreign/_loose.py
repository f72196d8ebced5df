"""The record of a format that keeps a tree, but not the contract."""

from dataclasses import replace

from relume.plugin import Record


def loose_record(record: Record) -> Record:
    """Have a decoded manifest restore as another tool's file does, into any model that fits."""
    for leaf in record.leaves.values():
        leaf.trainable = None
    return replace(record, foreign=True)
