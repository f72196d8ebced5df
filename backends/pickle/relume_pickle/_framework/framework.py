"""Stores what a `Pickled` holds as the bytes of its pickle."""

import pickle
from typing import Any

from relume import ContractError, UnsupportedError, UntrustedError
from relume.plugin import Array, Branch, Fields, Leaf, Scope, Stage
from relume_pickle._pickled import Pickled


class PickleFramework:
    """Describes `Pickled`, and nothing else. It holds no state."""

    def describe(self, value: object) -> Branch | None:
        return _describe(value) if isinstance(value, Pickled) else None

    def create(self, leaf: Leaf) -> Array:
        raise UnsupportedError("the pickle backend has no arrays of its own")

    def random_state(self) -> None:
        return None


def _describe(item: Pickled[Any]) -> Branch:
    def content(scope: Scope) -> object:
        if not scope.restoring:
            return Fields(pickle=_dump(item.value, scope.path))
        if scope.saved is None:
            return Fields()
        # The core stores long bytes as a leaf, and gives them back as bytes.
        saved = scope.saved.get("pickle") if isinstance(scope.saved, dict) else None
        if not isinstance(saved, bytes | Leaf):
            raise ContractError("the target is Pickled, and what was saved there is not")
        if not scope.trust:
            raise UntrustedError(
                "unpickling it can run any code; pass trust=True if you trust the checkpoint, or "
                "leave it out of the target"
            )
        # None takes whatever was saved, so `rebuild` gets the bytes.
        return Fields(pickle=None)

    def rebuild(saved: dict[str, bytes]) -> object:
        try:
            item.value = pickle.loads(saved["pickle"])
        except Exception as error:
            raise UnsupportedError(f"a Pickled object could not be made: {error!a}") from error
        return item

    return Branch(content, rebuild, Stage.STATE)


def _dump(value: object, path: str) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UnsupportedError(f"{path or 'the root'} cannot be pickled: {error}") from error
