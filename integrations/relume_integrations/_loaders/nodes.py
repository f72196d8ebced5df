"""torchdata's `nodes.Loader`.

Its `state_dict` starts an epoch to have a state, and the loader then ignores one that it is given.
It has no public way round that, so this module uses three private attributes.
"""

from typing import Any

from relume.plugin import Branch, Scope, Stage


def describe_nodes(loader: Any) -> Branch:
    def content(scope: Scope) -> object:
        if scope.restoring:
            return {}
        if loader._next_iter_state_dict is not None:
            return loader._next_iter_state_dict
        # An empty state says that it has not begun.
        return {} if loader._it is None else loader.state_dict()

    def rebuild(state: dict[str, Any]) -> object:
        if state:
            loader.load_state_dict(state)
        else:
            loader._next_iter_state_dict = None
        loader._iter_for_state_dict = False
        return loader

    return Branch(content, rebuild, Stage.STATE, replaced=True)
