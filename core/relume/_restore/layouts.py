"""Asks the plugins how another tool's file holds a model."""

from msgspec.structs import replace

from relume._contracts.reconstruction import Stage
from relume._data.errors import ContractError, about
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
    for spec in specs:
        if layout := registry.implementation(spec).layout(node.value, saved):
            paths = context.sources.add_defaults(node.path, saved_path, layout.sources)
            findings.taken.update(layout.needless)
            if layout.objection and _is_any_used(paths, context):
                raise ContractError(layout.objection)
            if layout.warning and _is_any_used(paths, context):
                findings.warnings.append(about(node.path, layout.warning))
            return replace(node, branch=layout.branch or node.branch)
    return node


def _is_any_used(paths: list[str], context: Context) -> bool:
    unkept = (path for path in paths if context.keeping.keep.match(path) is None)
    return any(map(context.sources.takes_default, unkept))
