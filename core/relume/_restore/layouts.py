"""Asks the plugins how another tool's file holds a model."""

from msgspec.structs import replace

from relume._contracts.reconstruction import Stage
from relume._data.leaf import Leaf
from relume._live.node import Node
from relume._plugins import registry
from relume._restore.context import Context
from relume._restore.plan import Findings


def laid_out(node: Node, saved_path: str, context: Context, findings: Findings) -> Node:
    """Give the node to match, and note the sources and the needless leaves of its layout."""
    specs = registry.layouts() if context.record.foreign and node.stage is Stage.MODEL else []
    saved = context.saved.subtree(saved_path) if specs else None
    if not isinstance(saved, dict):
        return node
    leaves = {name: leaf for name, leaf in saved.items() if type(leaf) is Leaf}
    for spec in specs:
        if layout := registry.implementation(spec).layout(node.value, leaves):
            context.sources.add_defaults(node.path, saved_path, layout.sources)
            findings.taken.update(layout.needless)
            return replace(node, branch=layout.branch or node.branch)
    return node
