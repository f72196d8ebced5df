"""torchdata's `nodes.Loader`.

Its `state_dict` starts an epoch to have a state, and the loader then ignores one that it is given.
It has no public way round that, so this module uses three private attributes.
"""

import sys
from typing import Any

from relume.plugin import Branch, Scope, Stage

_IN_PASS = "_relume_in_pass"


def describe_nodes(loader: Any) -> Branch:
    def content(scope: Scope) -> object:
        if scope.restoring:
            return {}
        if loader._next_iter_state_dict is not None:
            return loader._next_iter_state_dict
        # An empty state says that it has not begun.
        return {} if loader._it is None else {_IN_PASS: _is_in_pass(loader), **loader.state_dict()}

    def rebuild(state: dict[str, Any]) -> object:
        is_in_pass = state.pop(_IN_PASS, False)
        loader._next_iter_state_dict, loader._iter_for_state_dict = None, False
        if state:
            loader.load_state_dict(state)
        if is_in_pass:
            _take_up_pass(loader)
        return loader

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def _is_in_pass(loader: Any) -> bool:
    """Tell an epoch's last batch from its end, where the state is the same.

    A loop holds the iterator until it ends. Two references are the loader's and this call's.
    """
    return bool(loader._iter_for_state_dict) or sys.getrefcount(loader._it) > 2


def _take_up_pass(loader: Any) -> None:
    """Have the next loop get the rest of the saved pass, even if that is nothing."""
    restarts, loader.restart_on_stop_iteration = loader.restart_on_stop_iteration, False
    try:
        iter(loader)
    finally:
        loader.restart_on_stop_iteration = restarts
    loader._iter_for_state_dict = True
